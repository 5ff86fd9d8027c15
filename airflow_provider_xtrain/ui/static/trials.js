// A sweep's table: sorted by any column, with a box that puts a trial's curves on the charts.

import { colorOf, highlight } from "./charts.js";
import { fill, h } from "./dom.js";
import { number } from "./format.js";

let order = null; // until a heading is clicked, the server's: best first

export function drawTrials(run, choose) {
  fill("trials", [run.trials, run.drawn, order], () => run.trials?.length > 0 && table(run, choose));
}

function columns(run) {
  const of = (group) => {
    const names = [...new Set(run.trials.flatMap((trial) => Object.keys(trial[group])))];
    return names.map((name) => ({ id: `${group}-${name}`, name, kind: group, value: (trial) => trial[group][name] }));
  };
  const metrics = of("metrics");
  return [
    { id: "trial", name: "Trial", kind: "text", value: (trial) => trial.id, cell: (trial) => h("code", trial.id) },
    { id: "status", name: "Status", kind: "text", value: (trial) => trial.status, cell: status },
    ...metrics.filter(({ name }) => name === run.metric),
    ...of("params"),
    { id: "iterations", name: "Reports", kind: "metrics", value: (trial) => trial.iterations },
    ...metrics.filter(({ name }) => name !== run.metric),
  ];
}

const status = (trial) => [
  h(`span.badge.${trial.status.split(" ")[0]}`, trial.status),
  trial.error && h("span.error", { title: trial.error }, trial.error),
];

/** Missing values and NaN come last in either direction. */
function sorted(trials, column) {
  if (!column) return trials;
  const key = (trial) => {
    const value = column.value(trial);
    return value === "NaN" ? null : /^-?Infinity$/.test(value) ? Number(value) : value;
  };
  return [...trials].sort((left, right) => {
    const [a, b] = [key(left), key(right)];
    if (a == null || b == null) return (a == null) - (b == null);
    const numeric = typeof a === "number" && typeof b === "number";
    return order.sign * (numeric ? (a > b) - (a < b) : String(a).localeCompare(String(b), "en", { numeric: true }));
  });
}

function table(run, choose) {
  const all = columns(run);
  const heading = ({ id, name, kind }) => {
    const sign = order?.id === id ? order.sign : 0;
    const onclick = () => {
      order = { id, sign: sign === 1 ? -1 : 1 };
      drawTrials(run, choose);
    };
    const ariaSort = ["descending", "none", "ascending"][sign + 1];
    return h(`th.${kind}`, { ariaSort }, h("button", { type: "button", id: `sort-${id}`, onclick }, name));
  };
  const row = (trial) => {
    const box = h("input", {
      type: "checkbox",
      id: `draw-${trial.id}`,
      ariaLabel: `Draw ${trial.id}`,
      checked: run.drawn.includes(trial.id),
      style: { accentColor: colorOf(trial.id) ?? "" },
      onchange: () => choose(trial.id, box.checked),
    });
    return h(
      "tr",
      { onmouseenter: () => highlight(trial.id), onmouseleave: () => highlight(null) },
      h("td.box", box),
      all.map(({ kind, cell, value }) => h(`td.${kind}`, cell ? cell(trial) : number(value(trial)))),
    );
  };
  const count = run.trial_count > run.trials.length ? `The best ${run.trials.length} of ${run.trial_count}. ` : "";
  const rows = sorted(run.trials, all.find(({ id }) => id === order?.id)).map(row);
  return [
    h("h2", "Trials", h("small", `${count}Tick a trial to draw its curves.`)),
    h("div.card.scroll", { id: "trial-table" }, h("table", h("thead", h("tr", h("th"), all.map(heading))), h("tbody", rows))),
  ];
}
