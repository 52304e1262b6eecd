// The light or dark theme, and its colours for charts, which cannot use the stylesheets.

import { isReport } from "api";
import { redraw } from "redraw";

const SERIES_COLOURS = 8;
// Turning a hue by this many degrees again and again keeps all the hues far apart.
const GOLDEN_ANGLE = 137.508;

const darkScheme = matchMedia("(prefers-color-scheme: dark)");
// The values of the theme's variables by name, since reading one is slow.
const variables = new Map();

export function cssVariable(name) {
  if (!variables.has(name)) {
    const style = getComputedStyle(document.documentElement);
    variables.set(name, style.getPropertyValue(`--${name}`).trim());
  }
  return variables.get(name);
}

/** Returns the colour of a chart's line. No two indices have the same one. */
export function seriesColour(index) {
  if (index < SERIES_COLOURS) return cssVariable(`series-${index}`);
  const hue = ((index - SERIES_COLOURS) * GOLDEN_ANGLE) % 360;
  return `hsl(${hue.toFixed(1)}, 60%, ${cssVariable("series-lightness")})`;
}

export function switchTheme() {
  const theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  if (!isReport) localStorage.setItem("theme", theme);
  applyTheme(theme);
}

export function startTheme() {
  applyTheme(preferredTheme());
  darkScheme.addEventListener("change", () => applyTheme(preferredTheme()));
}

/** Returns the theme that the user chose, or else the system's. A report stores no choice. */
function preferredTheme() {
  if (!isReport && localStorage.getItem("theme")) return localStorage.getItem("theme");
  return darkScheme.matches ? "dark" : "light";
}

function applyTheme(theme) {
  document.documentElement.dataset.theme = theme;
  variables.clear();
  redraw();
}
