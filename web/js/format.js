// Numbers, times and lists as people read them.

const NONE = "–";
const whole = new Intl.NumberFormat("en");
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const timeOfDay = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const dayAndTime = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "short" });
const DAY_SECONDS = 86400;

/** @param {number} value */
export const count = (value) => whole.format(value);

/** @type {(value: number, noun: string) => string} */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number | string | undefined} value JSON has NaN and the infinities as strings. */
export function figure(value) {
  if (typeof value !== "number") return value ?? NONE;
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e15)) return value.toExponential(1);
  return (size >= 1e4 ? compact : threeDigits).format(value);
}

/** @param {number} share */
export const percent = (share) => `${Math.round(100 * share)}%`;

/** @param {number} share */
export const finePercent = (share) => `${figure(Number((100 * share).toPrecision(2)))}%`;

/** @param {number} value @param {string} unit */
function withPrefix(value, unit) {
  const prefixes = ["", "k", "M", "G", "T", "P"];
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), prefixes.length - 1);
  return `${threeDigits.format(value / 1000 ** power)} ${prefixes[power]}${unit}`;
}

/** @param {number | undefined} value */
export const bytes = (value) => (value === undefined ? NONE : withPrefix(value, "B"));

/** As links are sold. @param {number | undefined} value Bytes a second. */
export const bitRate = (value) => (value === undefined ? NONE : withPrefix(8 * value, "bit/s"));

/** @param {number | undefined} value Bytes a second. */
export const rate = (value) => (value === undefined ? NONE : `${bytes(value)}/s`);

/** @param {number | undefined} seconds */
export function duration(seconds) {
  if (seconds === undefined) return NONE;
  if (seconds > 0 && seconds < 1) return `${figure(Number((seconds * 1000).toPrecision(2)))} ms`;
  if (seconds < 90) return `${Number(seconds.toPrecision(2))} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  if (seconds < 2 * DAY_SECONDS) return `${(seconds / 3600).toFixed(1)} h`;
  return `${(seconds / DAY_SECONDS).toFixed(1)} days`;
}

/** @param {number} time Seconds since 1970. The date is left out within half a day. */
export function clock(time) {
  const isRecent = Math.abs(Date.now() / 1000 - time) < DAY_SECONDS / 2;
  return (isRecent ? timeOfDay : dayAndTime).format(time * 1000);
}

const ROUTES = { shm: "shared memory", nccl: "NCCL", tls: "TLS" };

/** @param {string | undefined} route As the API has it. */
export const routeName = (route) => ROUTES[route] ?? (route || NONE);
