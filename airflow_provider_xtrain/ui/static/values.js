// The arithmetic of a curve: smoothing, and the range of values that its chart shows. A gap in a curve is null.

const FEWEST_TO_JUDGE = 4;
const FENCE = 3;

/** An exponential moving average, corrected so that its start is not pulled toward zero. `weight` is below 1. */
export function smoothed(values, weight) {
  let sum = 0;
  let total = 0;
  return values.map((value) => {
    if (value === null) return null;
    sum = sum * weight + value;
    total = total * weight + 1;
    return sum / total;
  });
}

/**
 * The distinct values that are not far outside the middle 80%. The test is repeated on what is left, because a loss
 * that blows up has many outliers, each much larger than the last. The first value stays: a falling loss starts high.
 */
export function withoutOutliers(values) {
  let kept = [...new Set(values)].sort((a, b) => a - b);
  while (kept.length >= FEWEST_TO_JUDGE) {
    const last = kept.length - 1;
    const low = kept[Math.ceil(0.1 * last)];
    const high = kept[Math.floor(0.9 * last)];
    const median = kept[Math.floor(last / 2)];
    const margin = FENCE * Math.max(high - low, Math.abs(median) / 2);
    const inside = kept.filter((value) => value >= low - margin && value <= high + margin);
    if (margin === 0 || inside.length === kept.length) break;
    kept = inside;
  }
  return [...values.slice(0, 1), ...kept];
}

/** The lowest and the highest of some numbers. There may be too many to pass to `Math.min`. */
export function extent(values) {
  const low = values.reduce((a, b) => Math.min(a, b), Infinity);
  const high = values.reduce((a, b) => Math.max(a, b), -Infinity);
  return [low, high];
}
