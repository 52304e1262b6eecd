// Numbers in words.

export function figure(value) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  if (size >= 1e9 || (size && size < 0.001)) return value.toExponential(1);
  if (Number.isInteger(value) || size >= 1000) return Math.round(value).toLocaleString("en");
  return size >= 0.1 ? value.toFixed(size >= 100 ? 1 : size >= 10 ? 2 : 3) : value.toPrecision(2);
}

export const signed = (value) => (value > 0 ? "+" : "") + figure(value);

export const count = (number, noun) => `${figure(number)} ${noun}${number === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 59.5) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const [whole, minutes] = [Math.round(seconds), Math.round(seconds / 60)];
  if (minutes < 60) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return minutes < 2880 ? `${Math.floor(minutes / 60)} h ${minutes % 60} min` : `${Math.round(minutes / 1440)} days`;
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, size)) / 3));
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
