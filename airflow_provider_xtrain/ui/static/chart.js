// One metric's chart. It lives on between refreshes, so that its scale and its focus do too.
//
// Its data has a `name`, `lines` of {id, label, color, x, y}, `lost` lines, `marks`, and an `axis`.
// It may have a `format` for its values, and the `last` value as text if that is not finite.

import { themeColor } from "./colors.js";
import { button, h } from "./dom.js";
import { duration, number, plural, tick } from "./format.js";
import { paintMarks } from "./marks.js";
import { extent, smoothed, withoutOutliers } from "./values.js";

const HEIGHT = 200;
// The distances that an axis may have between its labels. uPlot's own end at 1e32, which a diverging loss passes.
const POWERS = Array.from({ length: 324 }, (_, place) => place - 16);
const ROUND_NUMBERS = POWERS.flatMap((power) => [1, 2, 5].map((digit) => Number(`${digit}e${power}`)));
const WHOLE_NUMBERS = ROUND_NUMBERS.filter(Number.isInteger);
const DURATIONS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 604800, 2592000];

export class Chart {
  /** `view` is shared with the other charts of its group: `zoom`, `smoothing`, `ignoresOutliers` and `zoomTo`. */
  constructor(name, view) {
    this.view = view;
    this.logarithmic = false;
    this.keyboardLine = 0;
    this.readout = h("span.readout");
    this.note = h("small.beyond");
    this.toggle = button("log", {
      ariaPressed: "false",
      title: "Logarithmic scale",
      onclick: () => this.toggleScale(),
    });
    this.frame = h("div.frame", {
      role: "img",
      tabIndex: 0,
      ondblclick: () => view.zoomTo(null),
      onkeydown: (event) => this.press(event),
      onfocus: () => this.readout.setAttribute("aria-live", "polite"),
      onblur: () => this.leave(),
    });
    const caption = h("figcaption", h("h3", { title: name }, name), this.note, this.readout, this.toggle);
    this.card = h("figure.card", caption, this.frame);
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

  toggleScale() {
    this.logarithmic = !this.logarithmic;
    this.toggle.ariaPressed = String(this.logarithmic);
    this.show(this.data);
  }

  show(data) {
    const content = JSON.stringify([data, this.logarithmic, this.view]);
    if (content === this.content) return;
    this.content = content;
    this.data = data;
    this.range = this.yRange();
    this.layers = this.makeLayers();
    const table = uPlot.join(this.layers.map(({ x, y }) => [x, y]));
    const shape = JSON.stringify([
      this.layers.map(({ color, isFaint }) => [color, isFaint]),
      this.logarithmic,
      data.axis,
    ]);
    if (shape === this.shape) {
      this.plot.setData(table);
    } else {
      this.shape = shape;
      this.plot?.destroy();
      this.plot = new uPlot(this.options(), table, this.frame);
    }
    const [, end] = extent(data.lines.flatMap(({ x }) => x.slice(-1)));
    this.frame.ariaLabel = `${data.name} up to ${this.place(Math.max(end, 0))}`;
    const labelled = data.marks.filter(({ label }) => label);
    this.frame.ariaDescription = labelled.map(({ label, x }) => `${label} at ${this.place(x)}`).join(". ");
    this.read(this.plot);
  }

  /** What is drawn, from the back: the lost steps, the faint values behind a smoothed line, and the lines. */
  makeLayers() {
    const { lines, lost } = this.data;
    const { smoothing } = this.view;
    const layers = lost.map((line) => ({ ...line, color: "--lost" }));
    if (smoothing > 0) layers.push(...lines.map((line) => ({ ...line, isFaint: true, line })));
    layers.push(...lines.map((line) => ({ ...line, y: smoothed(line.y, smoothing), line })));
    return layers.map((layer) => ({ ...layer, y: layer.y.map((value) => this.nearRange(value)) }));
  }

  /** A canvas drops a whole line if one of its points is too far away, so such a point is moved closer. */
  nearRange(value) {
    if (this.ifDrawable(value) === null) return null;
    const [low, high] = this.range;
    const reach = 100 * (high - low);
    return Math.min(Math.max(value, low - reach), high + reach);
  }

  ifDrawable(value) {
    return this.logarithmic && value <= 0 ? null : value;
  }

  xRange(low, high) {
    if (this.view.zoom) return this.view.zoom;
    const start = this.data.axis === "time" ? 0 : (low ?? 0);
    const [first, last] = extent([start, high ?? 0, ...this.data.marks.map(({ x }) => x)]);
    return first === last ? [first - 1, last + 1] : [first, last];
  }

  /** The range of the lines' values that are in view. Lost steps have no say in it. */
  yRange() {
    const [from, to] = this.view.zoom ?? [-Infinity, Infinity];
    const inView = this.data.lines.map(({ x, y }) =>
      y.filter((value, place) => this.ifDrawable(value) !== null && x[place] >= from && x[place] <= to),
    );
    const ignores = this.view.ignoresOutliers && !this.logarithmic;
    const counted = ignores ? inView.flatMap(withoutOutliers) : inView.flat();
    const [low, high] = counted.length ? extent(counted) : [1, 1];
    const beyond = [...new Set(inView.flat())].filter((value) => value < low || value > high);
    this.note.textContent = beyond.length ? `${plural(beyond.length, "outlier")} cut off` : "";
    if (this.logarithmic) return uPlot.rangeLog(low, high, 10, false);
    return uPlot.rangeNum(low, high, 0.1, true);
  }

  options() {
    const font = `11px ${getComputedStyle(document.body).fontFamily}`;
    const grid = { stroke: () => themeColor("--grid"), width: 1 };
    const axis = { stroke: () => themeColor("--muted"), grid, ticks: { show: false }, font };
    const labels = (format) => (_, ticks) => ticks.map((value) => format(value));
    const xAxis = { ...axis, size: 26, values: labels(tick), incrs: WHOLE_NUMBERS };
    if (this.data.axis === "time") Object.assign(xAxis, { values: labels(duration), incrs: DURATIONS, space: 90 });
    const yAxis = { ...axis, size: 60, incrs: ROUND_NUMBERS, values: labels(this.data.format ?? tick) };
    if (this.logarithmic) {
      yAxis.splits = (_, index, low, high) => logTicks(low, high);
      yAxis.filter = (_, ticks) => ticks;
    }
    const hasSeveral = this.data.lines.length > 1;
    return {
      ...this.size(),
      padding: [16, 24, 0, 0],
      pxAlign: false,
      legend: { show: false },
      focus: { alpha: 0.25 },
      cursor: { y: false, drag: { setScale: false }, focus: { prox: hasSeveral ? 24 : -1 } },
      scales: {
        x: { time: false, range: (_, low, high) => this.xRange(low, high) },
        y: { distr: this.logarithmic ? 3 : 1, range: () => this.range },
      },
      axes: [xAxis, yAxis],
      series: [{}, ...this.layers.map((layer) => seriesOf(layer, hasSeveral))],
      hooks: {
        draw: [(plot) => paintMarks(plot, [...this.data.marks, ...this.gaps()])],
        setCursor: [(plot) => this.read(plot)],
        setSeries: [(plot, index) => this.focusOn(plot, index)],
        setSelect: [(plot) => this.select(plot)],
      },
    };
  }

  /** Marks for the values that are NaN or infinite. On a time axis, a gap is only a pause between workers. */
  gaps() {
    if (this.data.axis === "time") return [];
    const places = this.data.lines.flatMap(({ x, y }) => x.filter((_, place) => y[place] === null));
    return places.map((x) => ({ kind: "gap", x, label: "×" }));
  }

  /** Dims all lines but the one with this id, or with null, none. */
  highlight(id) {
    const place = this.layers.findLastIndex(({ line }) => line !== undefined && line.id === id);
    this.plot.setSeries(place < 0 ? null : place + 1, { focus: true });
  }

  focusOn(plot, index) {
    this.focused = index;
    this.read(plot);
  }

  select(plot) {
    const { left, width } = plot.select;
    plot.setSelect({ width: 0, height: 0 }, false);
    if (width > 4) this.view.zoomTo([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
  }

  press(event) {
    const { min, max } = this.plot.scales.x;
    const { lines } = this.data;
    const inView = lines.at(this.keyboardLine % lines.length).x.filter((x) => x >= min && x <= max);
    const at = this.keyboardAt ?? inView.at(-1) ?? max;
    const place = inView.findLastIndex((x) => x <= at);
    const targets = {
      ArrowLeft: inView[place - 1],
      ArrowRight: inView[place + 1],
      Home: inView[0],
      End: inView.at(-1),
    };
    const turns = { ArrowUp: -1, ArrowDown: 1 };
    if (event.key in targets) {
      this.keyboardAt = targets[event.key] ?? at;
      this.plot.setCursor({ left: this.plot.valToPos(this.keyboardAt, "x"), top: 1 });
    } else if (event.key in turns && lines.length > 1) {
      this.keyboardLine += turns[event.key];
    } else if (event.key === "+") {
      this.view.zoomTo([(min + at) / 2, (max + at) / 2]);
    } else if (event.key === "-") {
      this.view.zoomTo(null);
    } else {
      return;
    }
    if (lines.length > 1) this.highlight(lines.at(this.keyboardLine % lines.length).id);
    event.preventDefault();
  }

  leave() {
    this.keyboardAt = null;
    this.keyboardLine = 0;
    this.readout.removeAttribute("aria-live");
    this.plot.setCursor({ left: -10, top: -10 });
  }

  place(x) {
    if (this.data.axis === "time") return duration(x);
    return `${this.data.axis} ${number(x)}`;
  }

  /** Shows the value under the pointer, or else a single line's newest. Smoothing does not change it. */
  read(plot) {
    const line = this.layers[this.focused - 1]?.line ?? this.data.lines[0];
    const isPointing = plot.cursor.idx != null;
    if (!line.x.length || (!isPointing && this.data.lines.length > 1)) {
      this.readout.replaceChildren();
      return;
    }
    let nearest = line.x.length - 1;
    let missing = this.data.last;
    if (this.data.axis === "time") nearest = Math.max(line.y.findLastIndex(Number.isFinite), 0);
    if (isPointing) {
      const distances = line.x.map((x) => Math.abs(x - plot.data[0][plot.cursor.idx]));
      nearest = distances.lastIndexOf(Math.min(...distances));
      missing = null;
    }
    const value = line.y[nearest];
    const text = value === null ? (missing ?? "no value") : (this.data.format ?? number)(value);
    const where = [line.label, this.place(line.x[nearest])].filter(Boolean).join(", ");
    this.readout.replaceChildren(h("span", where), h("b", text));
  }
}

function seriesOf({ color, isFaint }, hasSeveral) {
  const stroke = () => {
    const hex = color.startsWith("--") ? themeColor(color) : color;
    return isFaint ? `${hex}38` : hex;
  };
  const mostDots = hasSeveral ? 3 : 40;
  const isSparse = (plot, index) => plot.data[index].filter(Number.isFinite).length <= mostDots;
  return { stroke, width: 1.5, points: { size: 5, fill: stroke, show: isSparse } };
}

/** About five round values between the ends of a logarithmic axis. */
function logTicks(low, high) {
  const first = Math.floor(Math.log10(low));
  const decades = Math.ceil(Math.log10(high)) - first;
  const stride = Math.ceil(decades / 6) || 1;
  const digits = high / low > 200 ? [1] : [1, 2, 5];
  const ticks = [];
  for (let power = first; power <= first + decades; power += stride) {
    ticks.push(...digits.map((digit) => Number(`${digit}e${power}`)));
  }
  const inside = ticks.filter((value) => value >= low && value <= high);
  return inside.length > 1 ? inside : [low, high];
}
