// Where a run's weights came from, and the task's earlier runs, whose curves lie behind its own.

import { fill, h, uri } from "./dom.js";

const COLORS = ["#f59e0b", "#8b5cf6", "#10b981"];
const hidden = new Set();

/** For each earlier run that is ticked, its curve of this metric. */
export const earlierLines = (run, metric) =>
  run.earlier.flatMap(({ run_id, lines }, place) =>
    hidden.has(run_id) || !Object.hasOwn(lines, metric) ? [] : [{ ...lines[metric], color: COLORS[place] }],
  );

function row({ run_id, is_source, differences, more_differences }, place, redraw) {
  const box = h("input", {
    type: "checkbox",
    id: `earlier-${place}`,
    checked: !hidden.has(run_id),
    ariaLabel: `Draw ${run_id}`,
    style: { accentColor: COLORS[place] },
  });
  box.onchange = () => {
    hidden[box.checked ? "delete" : "add"](run_id);
    redraw();
  };
  const settings = differences.map(({ name, then, now }) => h("div", h("code", name), ` was ${then}, is ${now}`));
  return h(
    "tr",
    h("td.box", box),
    h("td", h("code", run_id), " ", is_source && h("span.badge.latest", "source")),
    h("td.story", settings.length ? settings : h("span.muted", "The same settings"), more_differences > 0 && `and ${more_differences} more`),
  );
}

export function drawOrigin({ source, earlier }, redraw) {
  fill("origin", [source, earlier.map((one) => ({ ...one, lines: null }))], () => [
    earlier.length > 0 && [
      h("h2", "Earlier runs", h("small", "Dashed on the charts")),
      h("div.card.scroll", h("table", h("tbody", earlier.map((one, place) => row(one, place, redraw))))),
    ],
    source && h("footer", h("span.muted", "Weights came from"), uri(source)),
  ]);
}
