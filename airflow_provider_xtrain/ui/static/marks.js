// Paints what happened in a run onto a chart. A mark has a `kind`, an `x`, and perhaps a `label`.

import { themeColor } from "./colors.js";

const TONES = { resume: "--warn", checkpoint: "--good", gap: "--bad", hang: "--bad", straggler: "--slow" };
// Where each kind's label ends, in pixels below the top of the plot.
const LABEL_ROWS = { resume: -2, gap: 12, hang: 24, straggler: 36 };

export function paintMarks(plot, marks) {
  const { ctx, bbox } = plot;
  const pixel = devicePixelRatio;
  const bottom = bbox.top + bbox.height;
  const taken = { resume: [], gap: [], hang: [], straggler: [] };
  ctx.save();
  ctx.font = `${10 * pixel}px ${getComputedStyle(document.body).fontFamily}`;
  ctx.textAlign = "left";
  ctx.textBaseline = "bottom";
  ctx.lineWidth = pixel;
  // The newest come first, so that theirs are the labels that are kept when some overlap.
  for (const { kind, x, label } of marks.toReversed()) {
    if (x < plot.scales.x.min || x > plot.scales.x.max) continue;
    const at = Math.round(plot.valToPos(x, "x", true));
    ctx.fillStyle = themeColor(TONES[kind]);
    ctx.strokeStyle = ctx.fillStyle;
    ctx.beginPath();
    if (kind === "checkpoint") {
      ctx.moveTo(at, bottom - 7 * pixel);
      ctx.lineTo(at + 4.5 * pixel, bottom + pixel);
      ctx.lineTo(at - 4.5 * pixel, bottom + pixel);
      ctx.fill();
      continue;
    }
    const baseline = bbox.top + LABEL_ROWS[kind] * pixel;
    if (kind !== "gap") {
      ctx.setLineDash([4 * pixel, 3 * pixel]);
      ctx.moveTo(at, baseline + 2 * pixel);
      ctx.lineTo(at, bottom);
      ctx.stroke();
    }
    const width = ctx.measureText(label).width;
    const left = Math.max(Math.min(at - width / 2, ctx.canvas.width - width - 4 * pixel), 0);
    const right = left + width + 4 * pixel;
    if (taken[kind].some(([from, to]) => left < to && right > from)) continue;
    taken[kind].push([left, right]);
    ctx.fillText(label, left, baseline);
  }
  ctx.restore();
}
