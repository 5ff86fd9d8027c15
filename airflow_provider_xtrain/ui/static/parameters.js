// A sweep's plots of each parameter against the metric. A dot is a trial.

import { colorOf } from "./colors.js";
import { fill, h } from "./dom.js";
import { number, tick } from "./format.js";
import { namesIn, own } from "./table.js";
import { extent, withoutOutliers } from "./values.js";

const MOST_LABELS = 6;
const LOGARITHMIC_FROM = 20;

let lastData = null;

const percent = (share) => `${100 * share}%`;

/** An axis has `share(value)`, the value's place between 0 and 1, and the `ticks` to label. */
function numericAxis(values) {
  const [low, high] = extent(values);
  const isLogarithmic = low > 0 && high / low >= LOGARITHMIC_FROM;
  const scaled = isLogarithmic ? Math.log : Number;
  const width = scaled(high) - scaled(low);
  const share = (value) => (width ? (scaled(value) - scaled(low)) / width : 0.5);
  const middle = isLogarithmic ? Math.sqrt(low * high) : (low + high) / 2;
  const distinct = [...new Set(values)];
  const ticks = distinct.length <= 3 ? distinct : [low, middle, high];
  return { share, ticks, label: (value) => tick(Number(value.toPrecision(3))), isLogarithmic };
}

function choiceAxis(values) {
  const choices = [...new Set(values.map(String))].sort();
  const share = (value) => (choices.indexOf(String(value)) + 0.5) / choices.length;
  const stride = Math.ceil(choices.length / MOST_LABELS);
  return { share, ticks: choices.filter((_, place) => place % stride === 0), label: String };
}

function dot(run, trial, name, x, y) {
  const value = own(trial.params, name);
  const score = trial.metrics[run.metric];
  const height = y.share(score);
  const isBeyond = !(height >= 0 && height <= 1);
  const element = h("div.dot", { title: `${trial.id}: ${name} ${number(value)}, ${run.metric} ${number(score)}` });
  element.style.left = percent(x.share(value));
  element.style.bottom = percent(Math.min(Math.max(height || 0, 0), 1));
  element.style.color = colorOf(trial.id) ?? "";
  element.classList.toggle("hollow", isBeyond || trial.status !== "finished");
  element.classList.toggle("winner", trial.id === run.best_trial);
  return element;
}

function plot(run, trials, name, y) {
  const having = trials.filter((trial) => Object.hasOwn(trial.params, name));
  const values = having.map((trial) => trial.params[name]);
  if (new Set(values).size < 2) return null;
  const x = values.every(Number.isFinite) ? numericAxis(values) : choiceAxis(values);
  const area = h(
    "div.scatter",
    { role: "img", ariaLabel: `${run.metric} against ${name}` },
    x.ticks.map((value) => h("small.x", { style: { left: percent(x.share(value)) } }, x.label(value))),
    y.ticks.map((value) => h("small.y", { style: { bottom: percent(y.share(value)) } }, y.label(value))),
    having.toReversed().map((trial) => dot(run, trial, name, x, y)),
  );
  const caption = h("figcaption", h("h3", { title: name }, name), x.isLogarithmic && h("small", "log scale"));
  return h("figure.card", caption, area);
}

function plots(run, trials) {
  const y = numericAxis(withoutOutliers(trials.map(({ metrics }) => metrics[run.metric])));
  const note = `Against each trial's latest ${run.metric}. A hollow dot has not run to its end, or is off the scale.`;
  const figures = namesIn(trials, "params").map((name) => plot(run, trials, name, y));
  return [h("h2", "Parameters", h("small", note)), h("div.charts.small", figures)];
}

export function drawParameters(run) {
  const trials = (run.trials ?? []).filter(({ metrics }) => Number.isFinite(own(metrics, run.metric)));
  // The dots of a thousand trials take most of a second to build, so they are built only if their data has changed.
  const data = JSON.stringify([trials, run.drawn, run.best_trial]);
  if (data === lastData) return;
  lastData = data;
  fill("parameters", trials.length > 1 && plots(run, trials));
}
