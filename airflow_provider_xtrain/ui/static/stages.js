// The stages of a Ray program, each with a radio button that makes the page show it.

import { badge, fill, h, tableCard } from "./dom.js";
import { listed, plural } from "./format.js";

function row(stage, shown, choose) {
  const id = `stage-${stage.number}`;
  const onchange = () => choose(stage.number);
  return h(
    "tr",
    h("td.box", h("input", { type: "radio", name: "stage", id, defaultChecked: stage.number === shown, onchange })),
    h("td", h("label", { htmlFor: id }, `Stage ${stage.number}: ${stage.name}`)),
    h("td", badge(stage.status)),
    h("td", stage.kind === "sweep" && plural(stage.trial_count, "trial")),
    h("td.wide", listed(stage.metrics)),
  );
}

export function drawStages({ stages, stage: shown }, choose) {
  const heading = h("h2", "Stages", h("small", "Each call of fit() is a stage. The page shows the chosen one."));
  const rows = stages.map((stage) => row(stage, shown, choose));
  fill("stages", rows.length > 0 && [heading, tableCard("stage-table", null, rows)]);
}
