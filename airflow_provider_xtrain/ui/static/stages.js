// The stages of a Ray program, each with a button that makes the page show it.

import { fill, h } from "./dom.js";
import { number, plural } from "./format.js";

const MOST_METRICS = 4;

function extent(stage) {
  if (stage.kind === "sweep") return plural(stage.trial_count, "trial");
  return "Training";
}

function row(stage, shown, choose) {
  const button = h("input", {
    type: "radio",
    name: "stage",
    id: `stage-${stage.number}`,
    checked: stage.number === shown,
    onchange: () => choose(stage.number),
  });
  const numbers = Object.entries(stage.metrics).filter(([, value]) => typeof value === "number");
  const metrics = numbers.slice(0, MOST_METRICS).map(([name, value]) => `${name} ${number(value)}`);
  return h(
    "tr",
    h("td.box", button),
    h("td", h("label", { htmlFor: button.id }, `Stage ${stage.number}: ${stage.name}`)),
    h("td", h(`span.badge.${stage.status}`, stage.status)),
    h("td", extent(stage)),
    h("td.story", metrics.join(", ")),
  );
}

export function drawStages({ stages, stage }, choose) {
  fill("stages", [stages, stage], () => {
    if (stages.length === 0) return null;
    const rows = stages.map((listed) => row(listed, stage, choose));
    return [
      h("h2", "Stages", h("small", "Each call of fit() is a stage. The page shows the chosen one.")),
      h("div.card.scroll", { id: "stage-table" }, h("table", h("tbody", rows))),
    ];
  });
}
