// A section of charts that share their zoom, their smoothing, and the choice to ignore outliers.

import { Chart } from "./chart.js";
import { fill, h } from "./dom.js";

const KEYS = {
  checkpoint: "Kept checkpoint",
  resume: "Resumed",
  hang: "Hang",
  straggler: "Straggler",
  lost: "Lost work",
  gap: "NaN or infinite",
};
const HELP = "Drag to zoom, double-click to reset. By keyboard: the arrows read values, + zooms in and - resets.";

export class ChartGroup {
  constructor(id, title) {
    this.id = id;
    this.charts = new Map();
    this.view = { zoom: null, smoothing: 0, ignoresOutliers: true, zoomTo: (zoom) => this.change({ zoom }) };
    this.note = h("small");
    this.grid = h("div.charts");
    this.section = document.getElementById(id);
    const heading = h("div.heading", h("h2", title, this.note), this.controls());
    this.section.append(heading, this.grid, h("div.keys", { id: `${id}-keys` }));
    document.addEventListener("theme", () => this.charts.forEach((chart) => chart.plot.redraw(false, true)));
  }

  controls() {
    const slider = h("input", { type: "range", min: 0, max: 0.99, step: 0.01, value: 0 });
    slider.oninput = () => this.change({ smoothing: slider.valueAsNumber });
    const box = h("input", { type: "checkbox", checked: true });
    box.onchange = () => this.change({ ignoresOutliers: box.checked });
    return h("div.controls", h("label", "Smoothing", slider), h("label", box, "Ignore outliers"));
  }

  change(settings) {
    Object.assign(this.view, settings);
    this.charts.forEach((chart) => chart.show(chart.data));
  }

  /** Draws a chart for each item of `list`, whose form chart.js describes. */
  draw(list, note) {
    this.note.textContent = note;
    const names = list.map(({ name }) => name);
    for (const [name, chart] of this.charts) {
      if (names.includes(name)) continue;
      chart.remove();
      this.charts.delete(name);
    }
    names.forEach((name, place) => {
      if (!this.charts.has(name)) this.charts.set(name, new Chart(name, this.view));
      const { card } = this.charts.get(name);
      if (this.grid.children[place] !== card) this.grid.insertBefore(card, this.grid.children[place] ?? null);
    });
    for (const data of list) this.charts.get(data.name).show(data);
    this.drawKeys(list);
  }

  drawKeys(list) {
    const kinds = new Set(list.flatMap(({ marks }) => marks.map(({ kind }) => kind)));
    if (list.some(({ lost }) => lost.length)) kinds.add("lost");
    if ([...this.charts.values()].some((chart) => chart.gaps().length)) kinds.add("gap");
    const shown = Object.keys(KEYS).filter((kind) => kinds.has(kind));
    const keys = shown.map((kind) => h(`span.key.${kind}`, KEYS[kind]));
    fill(`${this.id}-keys`, keys, list.length > 0 && h("span.help", HELP));
  }

  highlight(id) {
    this.charts.forEach((chart) => chart.highlight(id));
  }
}
