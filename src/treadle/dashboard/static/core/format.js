// Turns numbers and times into text.

const BYTE_UNITS = ["B", "kB", "MB", "GB", "TB"];
const MINUTES_A_DAY = 24 * 60;

/** Returns a number with about four significant digits, or a dash for anything else. */
export function formatNumber(value) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  const isTiny = size > 0 && size < 0.001;
  if (size >= 1e9 || isTiny) return value.toExponential(1);
  if (Number.isInteger(value) || size >= 1000) return Math.round(value).toLocaleString("en");
  if (size >= 100) return value.toFixed(1);
  if (size >= 10) return value.toFixed(2);
  if (size >= 0.1) return value.toFixed(3);
  return value.toPrecision(2);
}

export function formatSigned(value) {
  if (value > 0) return `+${formatNumber(value)}`;
  return formatNumber(value);
}

/** Returns the number with its noun, as in "1 step" and "1,000 steps". */
export function count(number, noun) {
  if (number === 1) return `1 ${noun}`;
  return `${formatNumber(number)} ${noun}s`;
}

export function formatDuration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  if (seconds < 59.5) return `${seconds.toFixed(0)} s`;
  const wholeSeconds = Math.round(seconds);
  const minutes = Math.round(seconds / 60);
  if (minutes < 60) return `${Math.floor(wholeSeconds / 60)} min ${wholeSeconds % 60} s`;
  if (minutes < 2 * MINUTES_A_DAY) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return `${Math.round(minutes / MINUTES_A_DAY)} days`;
}

export function formatBytes(bytes) {
  const thousands = Math.floor(Math.log10(Math.max(1, bytes)) / 3);
  const power = Math.min(thousands, BYTE_UNITS.length - 1);
  const amount = Number((bytes / 1000 ** power).toPrecision(3));
  return `${amount} ${BYTE_UNITS[power]}`;
}

/** Returns a percentage, which is 0% only for none and 100% only for all. */
export function formatShare(share) {
  if (typeof share !== "number") return "–";
  if (share > 0 && share < 0.005) return "<1%";
  if (share >= 0.995 && share < 1) return ">99%";
  return `${Math.round(100 * share)}%`;
}

/** Returns an interval as in "0.1 to 0.3", or nothing if there is none. */
export function formatInterval(interval, format = formatNumber) {
  if (!interval) return "";
  return `${format(interval[0])} to ${format(interval[1])}`;
}

/** Returns "step 3", or "steps 3 to 7". */
export function formatSteps(first, last = first) {
  if (first === last) return `step ${formatNumber(first)}`;
  return `steps ${formatNumber(first)} to ${formatNumber(last)}`;
}

/** Returns a time of ISO 8601 in the reader's time zone. */
export function formatTime(time) {
  const style = { year: "numeric", month: "short", day: "numeric" };
  const clock = { hour: "2-digit", minute: "2-digit", timeZoneName: "short" };
  return new Date(time).toLocaleString("en-GB", { ...style, ...clock });
}

/** Returns how long ago something was, roughly, so that the text seldom changes. */
export function formatAge(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 2 * MINUTES_A_DAY) return `${Math.floor(minutes / 60)} h ago`;
  return `${Math.floor(minutes / MINUTES_A_DAY)} days ago`;
}

export function capitalised(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
