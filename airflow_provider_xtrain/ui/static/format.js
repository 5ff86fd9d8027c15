// Numbers, times and sizes as text.

export function number(value) {
  if (value == null) return "–";
  if (typeof value !== "number") return String(value);
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-4))
    return value
      .toExponential(2)
      .replace(/\.?0+e\+?/, "e")
      .replace("+", "");
  if (Number.isInteger(value) || size >= 1000) return Math.round(value).toLocaleString("en-US");
  return String(Number(value.toPrecision(4)));
}

/** For example "step 1,200", or "epoch 3" for a run that counts epochs. */
export const stepText = ({ unit }, step) => `${unit} ${number(step)}`;

/** A setting's value, which is never rounded. */
export const setting = (value) => String(value ?? "unset");

const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 5 });

/** A label on an axis. */
export function tick(value) {
  if (value == null) return "";
  const size = Math.abs(value);
  if (size >= 1e4 && size < 1e12) return compact.format(value);
  return number(value);
}

export function duration(seconds) {
  const whole = Math.round(Math.max(seconds, 0));
  const [minutes, hours, days] = [60, 3600, 86400].map((length) => Math.floor(whole / length));
  const join = (large, rest, unit) => (rest === 0 ? large : `${large} ${rest} ${unit}`);
  if (days > 0) return join(`${days} d`, hours % 24, "h");
  if (hours > 0) return join(`${hours} h`, minutes % 60, "min");
  if (minutes > 0) return join(`${minutes} min`, whole % 60, "s");
  return `${whole} s`;
}

/** An estimated duration, without the digits that would change at each refresh. */
export function roughly(seconds) {
  if (seconds < 120) return duration(Math.ceil(seconds / 5) * 5);
  return duration(Math.round(seconds / 60) * 60);
}

export function bytes(count) {
  if (count == null) return "";
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  const amount = Number((count / 1000 ** power).toPrecision(3));
  return `${amount} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const clock = (seconds) => dates.format(seconds * 1000);

export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const capital = (text) => text[0].toUpperCase() + text.slice(1).replaceAll("_", " ");

/** For example "loss 0.25, accuracy 0.9". */
export function listed(metrics, most = 4) {
  const pairs = Object.entries(metrics).slice(0, most);
  return pairs.map(([name, value]) => `${name} ${number(value)}`).join(", ");
}
