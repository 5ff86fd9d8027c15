// The colours of lines. These read well on both themes' backgrounds.

const PALETTE = [
  "#3b82f6",
  "#f59e0b",
  "#10b981",
  "#ec4899",
  "#8b5cf6",
  "#06b6d4",
  "#84a80b",
  "#ef4444",
  "#a16207",
  "#64748b",
];

const assigned = new Map();

export const nthColor = (place) => PALETTE[place % PALETTE.length];

/** Gives a colour to each drawn trial or run. It keeps that colour for as long as it is drawn. */
export function assignColors(drawn) {
  for (const id of assigned.keys()) {
    if (!drawn.includes(id)) assigned.delete(id);
  }
  for (const id of drawn) {
    if (assigned.has(id)) continue;
    const taken = [...assigned.values()];
    const free = PALETTE.find((color) => !taken.includes(color));
    assigned.set(id, free ?? nthColor(taken.length));
  }
}

export const colorOf = (id) => assigned.get(id);

/** The present value of one of the style sheet's variables, such as "--accent". */
export const themeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
