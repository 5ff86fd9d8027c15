// A sweep's table of trials, each with a box that puts its curves on the charts.

import { h, statusCell } from "./dom.js";
import { drawColumn, namesIn, own } from "./table.js";

function columnsOf(trials, key, kind) {
  return namesIn(trials, key).map((name) => ({
    id: `${key}-${name}`,
    name,
    kind,
    value: (trial) => own(trial[key], name),
  }));
}

export function drawTrials(table, run, choose) {
  const trials = (run.trials ?? []).map((trial) => ({ ...trial, label: trial.id }));
  const metrics = columnsOf(trials, "metrics", "number");
  const columns = [
    drawColumn(run.drawn, choose),
    { id: "trial", name: "Trial", value: (trial) => trial.id, cell: (trial) => h("code", trial.id) },
    { id: "status", name: "Status", value: (trial) => trial.status, cell: statusCell },
    ...metrics.filter(({ name }) => name === run.metric),
    ...columnsOf(trials, "params", "setting"),
    { id: "iterations", name: "Reports", kind: "number", value: (trial) => trial.iterations },
    ...metrics.filter(({ name }) => name !== run.metric),
  ];
  let note = "Tick a trial to draw its curves.";
  if (run.trial_count > trials.length) note = `The best ${trials.length} of ${run.trial_count}. ${note}`;
  table.section.hidden = trials.length === 0;
  table.draw(trials, columns, note);
}
