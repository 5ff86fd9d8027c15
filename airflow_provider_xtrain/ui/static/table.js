// A section with a table that sorts by any column. A long one has pages and a filter, so that it stays quick.
//
// A column has an `id`, a `name`, and `value(row)`, which it sorts by. It may have `cell(row)` and a CSS `kind`.

import { colorOf } from "./colors.js";
import { button, fill, h, tableCard } from "./dom.js";
import { number } from "./format.js";

const PAGE_LENGTH = 25;
const collator = new Intl.Collator("en", { numeric: true });

export class Table {
  /** `onPoint` gets the row under the pointer, or null. */
  constructor(id, title, onPoint = () => {}) {
    this.id = id;
    this.onPoint = onPoint;
    this.order = null;
    this.page = 0;
    this.note = h("small");
    this.filter = h("input", { type: "search", placeholder: "Filter", ariaLabel: `Filter ${title.toLowerCase()}` });
    this.filter.oninput = () => this.turnTo(0);
    this.section = document.getElementById(id);
    this.section.append(h("div.heading", h("h2", title, this.note), this.filter), h("div", { id: `${id}-table` }));
  }

  /** Until a heading is clicked, the rows keep their order. */
  draw(rows, columns, note) {
    this.rows = rows;
    this.columns = columns;
    this.note.textContent = note;
    this.filter.hidden = rows.length <= PAGE_LENGTH && !this.filter.value;
    this.turnTo(this.page);
  }

  turnTo(page) {
    const rows = this.sorted(this.filtered());
    const lastPage = Math.max(Math.ceil(rows.length / PAGE_LENGTH) - 1, 0);
    this.page = Math.max(Math.min(page, lastPage), 0);
    const first = this.page * PAGE_LENGTH;
    const shown = rows.slice(first, first + PAGE_LENGTH).map((row) => this.row(row));
    const headings = this.columns.map((column) => this.heading(column));
    const pager = !this.filter.hidden && this.pager(first, shown.length, rows.length);
    fill(`${this.id}-table`, this.rows.length > 0 && [tableCard(`${this.id}-scroll`, headings, shown), pager]);
  }

  filtered() {
    const words = this.filter.value.toLowerCase().split(" ").filter(Boolean);
    if (words.length === 0) return this.rows;
    return this.rows.filter((row) => {
      const text = this.columns
        .map((column) => column.value?.(row))
        .join(" ")
        .toLowerCase();
      return words.every((word) => text.includes(word));
    });
  }

  /** Missing values and NaN come last in either direction. */
  sorted(rows) {
    const column = this.columns.find(({ id }) => id === this.order?.id);
    if (column === undefined) return rows;
    return rows.toSorted((left, right) => {
      const a = sortKey(column.value(left));
      const b = sortKey(column.value(right));
      if (a == null || b == null) return (a == null) - (b == null);
      if (typeof a === "number" && typeof b === "number") return this.order.sign * (Math.sign(a - b) || 0);
      return this.order.sign * collator.compare(a, b);
    });
  }

  heading({ id, name, kind = "text", value }) {
    if (value === undefined) return h(`th.${kind}`, { ariaLabel: name });
    const sign = this.order?.id === id ? this.order.sign : 0;
    const onclick = () => {
      this.order = { id, sign: sign === 1 ? -1 : 1 };
      this.turnTo(0);
    };
    const ariaSort = ["descending", "none", "ascending"][sign + 1];
    return h(`th.${kind}`, { ariaSort }, h("button", { type: "button", id: `${this.id}-sort-${id}`, onclick }, name));
  }

  row(row) {
    const cells = this.columns.map(({ kind = "text", cell, value }) =>
      h(`td.${kind}`, cell ? cell(row) : number(value(row))),
    );
    return h("tr", { onmouseenter: () => this.onPoint(row), onmouseleave: () => this.onPoint(null) }, cells);
  }

  pager(first, count, total) {
    const turn = (label, by) =>
      button(label, { id: `${this.id}-${label}`, onclick: () => this.turnTo(this.page + by) });
    const range = total ? `${number(first + 1)} to ${number(first + count)} of ${number(total)}` : "Nothing matches";
    return h("div.pager", h("small", range), turn("Previous", -1), turn("Next", 1));
  }
}

/** Text that spells a number, as a script's arguments and infinities do, sorts as that number. */
function sortKey(value) {
  if (value === "NaN") return null;
  const spellsNumber = typeof value === "string" && value.trim() !== "" && !Number.isNaN(Number(value));
  return spellsNumber ? Number(value) : value;
}

/** The column of boxes that put rows on the charts. Each row has an `id` and a `label`. */
export function drawColumn(drawn, choose) {
  const cell = ({ id, label }) => {
    const box = h("input", {
      type: "checkbox",
      id: `draw-${id}`,
      ariaLabel: `Draw ${label}`,
      defaultChecked: drawn.includes(id),
    });
    box.style.accentColor = colorOf(id) ?? "";
    box.onchange = () => choose(id, box.checked);
    return box;
  };
  return { id: "draw", name: "Draw", kind: "box", cell };
}

/** The names that any row has under a key, such as its parameters. */
export const namesIn = (rows, key) => [...new Set(rows.flatMap((row) => Object.keys(row[key])))];

/** The value of a name that a user chose, which may be one such as "constructor". */
export const own = (values, name) => (Object.hasOwn(values, name) ? values[name] : null);
