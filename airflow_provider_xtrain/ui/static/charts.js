// One chart for each metric. Charts live on between refreshes, so that a zoom does too.

import { h } from "./dom.js";
import { capital, number, tick } from "./format.js";
import { earlierLines } from "./origin.js";

const HEIGHT = 200;
const PALETTE = ["#3b82f6", "#f59e0b", "#10b981", "#ec4899", "#8b5cf6", "#06b6d4", "#84a80b", "#ef4444", "#a16207", "#64748b"];
const WHOLE_NUMBERS = [...Array(15).keys()].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));

const charts = new Map();
const colors = new Map();
const themed = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(name);
let zoom = null;

/** A trial keeps its colour for as long as it is drawn. */
export function assignColors(trials) {
  for (const trial of colors.keys()) if (!trials.includes(trial)) colors.delete(trial);
  for (const trial of trials.filter((one) => !colors.has(one))) {
    const taken = [...colors.values()];
    colors.set(trial, PALETTE.find((one) => !taken.includes(one)) ?? PALETTE[taken.length % PALETTE.length]);
  }
}

export const colorOf = (trial) => colors.get(trial);

export function drawCharts(run) {
  const names = run.charts.map(({ name }) => name);
  for (const [name, chart] of charts) {
    if (!names.includes(name)) {
      chart.remove();
      charts.delete(name);
    }
  }
  run.charts.forEach((data, place) => {
    if (!charts.has(data.name)) charts.set(data.name, new Chart(data.name));
    charts.get(data.name).card.style.order = place;
  });
  for (const { lost, ...data } of run.charts) {
    const behind = [...earlierLines(run, data.name), ...lost];
    charts.get(data.name).show({ ...data, behind, marks: run.marks, axis: run.axis });
  }
}

export function repaintCharts() {
  for (const chart of charts.values()) chart.plot?.redraw(false, true);
}

export function highlight(trial) {
  for (const { plot, data } of charts.values()) {
    const place = data.lines.findIndex((line) => line.trial === trial);
    plot.setSeries(place < 0 ? null : 1 + data.behind.length + place, { focus: true });
  }
}

function zoomTo(range) {
  zoom = range;
  for (const chart of charts.values()) chart.plot.setData(chart.plot.data);
}

class Chart {
  constructor(name) {
    this.logarithmic = false;
    this.readout = h("span.readout");
    this.toggle = h("button", { type: "button", ariaPressed: "false", title: "Logarithmic scale" }, "log");
    this.toggle.onclick = () => {
      this.logarithmic = !this.logarithmic;
      this.toggle.ariaPressed = String(this.logarithmic);
      this.show(this.data);
    };
    this.frame = h("div.frame", { role: "img", ondblclick: () => zoomTo(null) });
    this.card = h("figure.card", h("figcaption", h("h3", { title: name }, name), this.readout, this.toggle), this.frame);
    document.getElementById("charts").append(this.card);
    this.observer = new ResizeObserver(() => this.plot?.setSize(this.size()));
    this.observer.observe(this.frame);
  }

  remove() {
    this.observer.disconnect();
    this.plot?.destroy();
    this.card.remove();
  }

  size() {
    return { width: this.frame.clientWidth, height: HEIGHT };
  }

  show(data) {
    const content = JSON.stringify([data, this.logarithmic]);
    if (content === this.content) return;
    this.content = content;
    this.data = data;
    const lines = [...data.behind, ...data.lines];
    const fit = (value) => (this.logarithmic && value <= 0 ? null : value);
    const table = uPlot.join(lines.map(({ x, y }) => [x, y.map(fit)]));
    const shape = JSON.stringify([data.behind.map(({ color }) => color), data.lines.map(({ trial }) => trial), this.logarithmic]);
    if (shape === this.shape) {
      this.plot.setData(table);
    } else {
      this.shape = shape;
      this.plot?.destroy();
      this.plot = new uPlot(this.options(), table, this.frame);
    }
    this.frame.ariaLabel = `${data.name} up to ${data.axis} ${table[0].at(-1)}`;
    this.read(this.plot);
  }

  options() {
    const font = `11px ${getComputedStyle(document.body).fontFamily}`;
    const axis = { stroke: themed("--muted"), grid: { stroke: themed("--grid"), width: 1 }, ticks: { show: false }, font };
    const values = (_, ticks) => ticks.map(tick);
    const sparse = (plot, index) => plot.data[index].filter(Number.isFinite).length <= (this.data.lines.length > 1 ? 3 : 40);
    const dots = (stroke) => ({ size: 5, fill: stroke, show: sparse });
    const thin = (stroke) => ({ stroke, width: 1.25, points: dots(stroke) });
    const solid = (stroke) => ({ stroke, width: 1.5, points: dots(stroke) });
    return {
      ...this.size(),
      padding: [16, 24, 0, 0],
      pxAlign: false,
      legend: { show: false },
      focus: { alpha: 0.25 },
      cursor: { y: false, drag: { setScale: false }, focus: { prox: this.data.lines.length > 1 ? 24 : -1 } },
      scales: {
        x: { time: false, range: (_, low, high) => zoom ?? (low === high ? [low - 1, high + 1] : [low, high]) },
        y: { distr: this.logarithmic ? 3 : 1 },
      },
      axes: [
        { ...axis, values, size: 26, incrs: WHOLE_NUMBERS },
        { ...axis, values, size: 60 },
      ],
      series: [
        {},
        ...this.data.behind.map(({ color }) => (color ? { ...thin(color), dash: [5, 4] } : thin(themed("--lost")))),
        ...this.data.lines.map(({ trial }) => solid(trial ? colorOf(trial) : themed("--accent"))),
      ],
      hooks: {
        draw: [(plot) => this.mark(plot)],
        setCursor: [(plot) => this.read(plot)],
        setSeries: [(plot, index) => ((this.focused = index), this.read(plot))],
        setSelect: [(plot) => this.select(plot)],
      },
    };
  }

  select(plot) {
    const { left, width } = plot.select;
    plot.setSelect({ width: 0, height: 0 }, false);
    if (width > 4) zoomTo([left, left + width].map((position) => plot.posToVal(position, "x")));
  }

  /** The value under the pointer, or else the newest. */
  read(plot) {
    const { lines, behind, last, axis } = this.data;
    const place = lines.length === 1 ? 0 : (this.focused ?? 0) - 1 - behind.length;
    const line = lines[place];
    if (plot.cursor.idx == null || !line?.x.length) {
      const newest = last == null ? [] : [h("span", `${axis} ${number(line.x.at(-1))}`), h("b", number(last))];
      return this.readout.replaceChildren(...newest);
    }
    const distances = line.x.map((x) => Math.abs(x - plot.data[0][plot.cursor.idx]));
    const nearest = distances.lastIndexOf(Math.min(...distances));
    const where = [line.trial, `${axis} ${number(line.x[nearest])}`].filter(Boolean).join(", ");
    this.readout.replaceChildren(h("span", where), h("b", number(line.y[nearest] ?? "not finite")));
  }

  mark(plot) {
    const { ctx, bbox } = plot;
    const unit = devicePixelRatio;
    const [right, bottom] = [bbox.left + bbox.width, bbox.top + bbox.height];
    const gaps = this.data.lines.flatMap(({ x, y }) => x.filter((_, place) => y[place] === null));
    let [free, lastGap] = [0, -Infinity]; // marks that would overlap are left out
    ctx.save();
    ctx.font = `${10 * unit}px ${getComputedStyle(document.body).fontFamily}`;
    Object.assign(ctx, { textAlign: "center", textBaseline: "bottom", lineWidth: unit });
    for (const { kind, x, label } of [...this.data.marks, ...gaps.map((x) => ({ kind: "gap", x }))]) {
      if (x > plot.scales.x.max || (zoom && x < zoom[0])) continue;
      const at = Math.max(Math.round(plot.valToPos(x, "x", true)), bbox.left);
      ctx.fillStyle = ctx.strokeStyle = themed({ resume: "--warn", checkpoint: "--good", gap: "--bad" }[kind])();
      ctx.beginPath();
      if (kind === "resume") {
        ctx.setLineDash([4 * unit, 3 * unit]);
        ctx.moveTo(at, bbox.top);
        ctx.lineTo(at, bottom);
        ctx.stroke();
        const half = ctx.measureText(label).width / 2;
        const middle = Math.min(at, right - half);
        if (middle - half > free) {
          ctx.fillText(capital(label), middle, bbox.top - 2 * unit);
          free = middle + half + 6 * unit;
        }
      } else if (kind === "checkpoint") {
        for (const [dx, dy] of [[0, -7], [4.5, 1], [-4.5, 1]]) ctx.lineTo(at + dx * unit, bottom + dy * unit);
        ctx.fill();
      } else if (Math.abs(at - lastGap) > 8 * unit) {
        ctx.fillText("×", (lastGap = at), bbox.top + 12 * unit);
      }
    }
    ctx.restore();
  }
}
