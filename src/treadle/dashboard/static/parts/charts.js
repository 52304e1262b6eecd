// Curves, their legends, and a zoom that is kept in the address.

import { h } from "dom";
import { formatNumber, formatSteps } from "format";
import { plot, plotlyLabel } from "plot";
import { currentRoute, navigate } from "route";
import { seriesColour } from "theme";

const BAND_OPACITY = 0.15;
// These lines have the same colour in every chart.
const SERIES_OF_LINE = new Map([
  ["training", 0],
  ["held out", 1],
  ["validation", 2],
]);

/** Returns listeners with which dragging across a chart sets two parameters of the address. */
export function zoomListeners(startName, endName, round) {
  function relayout(event) {
    const start = event["xaxis.range[0]"];
    const end = event["xaxis.range[1]"];
    if (event["xaxis.autorange"]) {
      navigate({ [startName]: null, [endName]: null });
    } else if (start !== undefined && end !== undefined) {
      navigate({ [startName]: round(start), [endName]: round(end) });
    }
  }
  return { relayout };
}

export const ZOOM_TO_STEPS = zoomListeners("first", "last", (x) => Math.max(0, Math.round(x)));
export const ZOOM_TO_RANGE = zoomListeners("from", "to", (x) => Number(x.toPrecision(6)));

/** Returns the layout of an axis that shows the range of `ZOOM_TO_RANGE`. */
export function zoomedAxis() {
  const { from, to } = currentRoute();
  if (Number(from) < Number(to)) return { range: [Number(from), Number(to)] };
  return { autorange: true };
}

/** Returns the layout of an axis of steps, which shows all of these or the chosen range. */
export function stepAxis(steps, { first, last } = {}) {
  const start = Number(first ?? Math.min(...steps));
  const end = Number(last ?? Math.max(...steps));
  const axis = { hoverformat: ",.0f", autorange: true };
  // There are no ticks between two steps.
  if (end - start < 8) axis.dtick = 1;
  if ((first || last) && start <= end)
    return { ...axis, autorange: false, range: [start - 0.5, end + 0.5] };
  return axis;
}

/** Returns the trace that shades a curve's range, if it has one. */
export function bandTraces({ x, low, high }, colour) {
  if (!low) return [];
  const band = {
    x: [...x, ...x.toReversed()],
    y: [...low, ...high.toReversed()],
    mode: "none",
    fill: "toself",
    fillcolor: colour,
    opacity: BAND_OPACITY,
    hoverinfo: "skip",
  };
  return [band];
}

/** Returns a curve's trace. Its hover text says where a point is, by default at which step. */
export function lineTrace({ x, y, name }, colour, place = "step %{x:,.0f}") {
  // A few points far apart are joined by dots, since nothing is known in between.
  const isSparse = x.length < 10 && x.at(-1) - x[0] >= 3 * x.length;
  return {
    x,
    y,
    name: plotlyLabel(name),
    mode: x.length < 25 ? "lines+markers" : "lines",
    line: { color: colour, width: 1.8, dash: isSparse ? "dot" : "solid" },
    marker: { size: 6 },
    hovertemplate: `%{y:.4~g} at ${place}`,
  };
}

export function legendItem(colour, name, value, note) {
  const swatch = h("i", { style: `background: ${colour}` });
  return h("li", swatch, name, value && h("b", value), note && ` ${note}`);
}

/** Describes a card for each of the server's charts. */
export function chartCards(charts, route) {
  return charts.map((chart) => chartCard(chart, route));
}

function chartCard({ title, hint, series }, route) {
  const needsNoName = series.length === 1 && series[0].name === "training";
  const hasUsualLines = series.every(({ name }) => SERIES_OF_LINE.has(name));
  const legendItems = [];
  const traces = [];
  for (const [index, curve] of series.entries()) {
    const colour = seriesColour(hasUsualLines ? SERIES_OF_LINE.get(curve.name) : index);
    const name = needsNoName ? "" : curve.name;
    const value = curve.last && formatNumber(curve.last.value);
    const place = curve.last && `at ${formatSteps(curve.last.step)}`;
    legendItems.push(legendItem(colour, name, value, place));
    traces.push(...bandTraces(curve, colour), lineTrace(curve, colour));
  }
  const endSteps = series.flatMap(({ x }) => [x[0], x.at(-1)]);
  return h(
    "section.card",
    { key: title },
    h("header", h("h2", title), h("ul.legend", legendItems)),
    plot(`${title} by step`, traces, { xaxis: stepAxis(endSteps, route) }, ZOOM_TO_STEPS),
    h("p.hint", hint),
  );
}
