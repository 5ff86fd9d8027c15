// The table of kept checkpoints, each with the buttons that act on it.

import { badge, copyButton, h } from "./dom.js";
import { bytes, capital, listed } from "./format.js";

export function drawCheckpoints(table, run, actions) {
  const { checkpoints, checkpoint_count: count } = run;
  const otherMetrics = ({ metrics }) =>
    listed(Object.fromEntries(Object.entries(metrics).filter(([name]) => name !== run.metric)));
  const columns = [
    run.trials && { id: "trial", name: "Trial", value: (row) => row.trial, cell: (row) => h("code", row.trial) },
    { id: "step", name: capital(run.unit), kind: "number", value: (row) => row.step },
    run.metric && { id: "value", name: run.metric, kind: "number", value: (row) => row.value },
    { id: "size", name: "Size", kind: "number", value: (row) => row.bytes, cell: (row) => bytes(row.bytes) },
    { id: "tags", name: "Tags", value: (row) => row.tags.join(" "), cell: (row) => row.tags.map((tag) => badge(tag)) },
    { id: "metrics", name: "Other metrics", kind: "wide", cell: otherMetrics },
    {
      id: "act",
      name: "Actions",
      kind: "buttons",
      cell: (row) => [actions.checkpointButtons(row), copyButton(row.uri, "Copy URI")],
    },
  ];
  const note = count > checkpoints.length ? `${checkpoints.length} of the ${count} kept` : `${count || "None"} kept`;
  table.draw(checkpoints, columns.filter(Boolean), note);
}
