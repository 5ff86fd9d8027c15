// Turns a run's curves into charts: those that it reported, and those that its job measured.

import { colorOf, nthColor } from "./colors.js";
import { bytes, number, plural } from "./format.js";

const SYSTEM_CHARTS = {
  learning_rate: { name: "Learning rate" },
  steps_per_second: { name: "Optimizer steps per second" },
  gpu_use: { name: "GPU use", format: (value) => `${number(value)}%` },
  gpu_memory: { name: "GPU memory", format: bytes },
};

function noteOn(run) {
  const notes = [];
  if (run.loading) notes.push("Reading the history…");
  else if (run.charts.length) notes.push(`By ${run.axis}.`);
  else if (run.trials?.length && !run.drawn.length) notes.push("No trial is ticked.");
  else notes.push("No metrics have been reported.");
  if (run.left_out) notes.push("Some metrics or trials have no curve: there are too many.");
  if (run.damaged_chunks > 0) notes.push(`${plural(run.damaged_chunks, "file")} of the history could not be read.`);
  return notes.join(" ");
}

export function drawMetrics(group, run) {
  const marks = run.marks.filter(({ x }) => x !== null);
  const colored = (line) => ({ ...line, id: line.label, color: line.label ? colorOf(line.label) : "--accent" });
  const charts = run.charts.map((chart) => ({ ...chart, lines: chart.lines.map(colored), marks, axis: run.axis }));
  group.draw(charts, noteOn(run));
}

export function drawSystem(group, run) {
  const marks = run.marks.filter(({ time }) => time).map((mark) => ({ ...mark, x: mark.time - run.began }));
  const colored = (line, place) => {
    const trialColor = line.label && colorOf(line.label);
    return { ...line, id: line.label, color: trialColor || nthColor(place) };
  };
  const order = Object.keys(SYSTEM_CHARTS);
  const ordered = run.system_charts.toSorted((a, b) => order.indexOf(a.name) - order.indexOf(b.name));
  const charts = ordered.map((chart) => {
    return { ...chart, ...SYSTEM_CHARTS[chart.name], lines: chart.lines.map(colored), marks, axis: "time" };
  });
  group.section.hidden = charts.length === 0;
  group.draw(charts, "Measured by the job. By time since the run began.");
}
