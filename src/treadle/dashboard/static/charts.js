// Charts, which Plotly draws when they come into sight.

import { isReport } from "api";
import { escapeControls, fill, h } from "dom";
import { formatNumber } from "format";
import { navigate } from "route";

const SERIES_COLOURS = 8;
const MAX_LABEL_LENGTH = 60;
// This is appended to a colour, to give it an opacity of 15%.
const BAND_ALPHA = "26";

const plotlyLoaded = new Promise((resolve) => {
  if (window.Plotly) resolve();
  else document.getElementById("plotly").addEventListener("load", resolve);
});

export function cssVariable(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

export function seriesColour(index) {
  return cssVariable(`series-${index % SERIES_COLOURS}`);
}

/** Escapes text for Plotly, which reads tags and templates in its labels. */
export function plotlyLabel(text) {
  const shortText = escapeControls(text).slice(0, MAX_LABEL_LENGTH);
  return shortText.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
}

const plots = new Set();

const visibilityObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    target.isInSight = isIntersecting;
    target.paint();
  }
});

const sizeObserver = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (isPainted(target) && target.isInSight) Plotly.Plots.resize(target);
  }
});

/** Plotly keeps the traces of a chart in its element's `data`. */
function isPainted(element) {
  return Boolean(element.data);
}

/** Frees the charts that are no longer on the page. */
export function forgetRemovedCharts() {
  for (const element of plots) {
    if (element.isConnected) continue;
    plots.delete(element);
    visibilityObserver.unobserve(element);
    sizeObserver.unobserve(element);
    if (isPainted(element)) Plotly.purge(element);
  }
}

function themedLayout({ xaxis, yaxis, ...layout }) {
  const axis = {
    gridcolor: cssVariable("grid"),
    zeroline: false,
    automargin: true,
    exponentformat: "SI",
  };
  return {
    margin: { l: 44, r: 12, t: 8, b: 24 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: cssVariable("sans"), size: 11, color: cssVariable("faint") },
    hoverlabel: {
      bgcolor: cssVariable("card"),
      bordercolor: cssVariable("line"),
      font: { color: cssVariable("text") },
      namelength: -1,
    },
    hovermode: "x unified",
    showlegend: false,
    xaxis: {
      ...axis,
      showgrid: false,
      showline: true,
      linecolor: cssVariable("line"),
      spikethickness: -2,
      ...xaxis,
    },
    yaxis: { ...axis, fixedrange: true, ticklabelstandoff: 5, hoverformat: ".4~g", ...yaxis },
    ...layout,
  };
}

/**
 * Returns an element whose `draw(traces, layout)` shows a chart as soon as it is in sight.
 *
 * The listeners are for Plotly's events, by name.
 */
export function plot(label, listeners = {}) {
  const element = h("div.plot", { role: "img", "aria-label": label });
  let pending = null;

  element.draw = (traces, layout = {}) => {
    pending = { traces, layout };
    element.paint();
  };

  element.paint = async () => {
    await plotlyLoaded;
    // Each chart is painted in a task of its own, so that the page stays responsive.
    await new Promise((resolve) => setTimeout(resolve));
    if (!pending || !element.isInSight || !element.isConnected) return;
    const { traces, layout } = pending;
    pending = null;
    const isFirstTime = !isPainted(element);
    const config = { displayModeBar: false, showTips: false };
    await Plotly.react(element, traces, themedLayout(layout), config);
    if (!isFirstTime) return;
    for (const [name, listener] of Object.entries(listeners)) {
      element.on(`plotly_${name}`, listener);
    }
  };

  plots.add(element);
  visibilityObserver.observe(element);
  sizeObserver.observe(element);
  return element;
}

/** With these listeners, dragging across a chart chooses those steps for the whole view. */
export const ZOOM_TO_STEPS = {
  relayout(event) {
    if (isReport) return;
    const first = event["xaxis.range[0]"];
    const last = event["xaxis.range[1]"];
    if (event["xaxis.autorange"]) {
      navigate({ first: null, last: null });
    } else if (first !== undefined && last !== undefined) {
      navigate({ first: Math.max(0, Math.floor(first)), last: Math.max(0, Math.ceil(last)) });
    }
  },
};

/** Returns the layout of an axis that has no ticks between two steps. */
export function stepAxis(steps) {
  const axis = { hoverformat: ",.0f" };
  const range = Math.max(...steps) - Math.min(...steps);
  if (range < 8) axis.dtick = 1;
  return axis;
}

/** Returns the traces that shade a curve's range, if it has one. */
export function bandTraces({ x, low, high }, colour) {
  if (!low) return [];
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  return [
    { ...edge, y: low },
    { ...edge, y: high, fill: "tonexty", fillcolor: `${colour}${BAND_ALPHA}` },
  ];
}

export function lineTrace({ x, y, name }, colour) {
  // A few points far apart are joined by dots, since nothing is known in between.
  const isSparse = x.length < 10 && x.at(-1) - x[0] >= 3 * x.length;
  return {
    x,
    y,
    name: plotlyLabel(name),
    mode: x.length < 25 ? "lines+markers" : "lines",
    line: { color: colour, width: 1.8, dash: isSparse ? "dot" : "solid" },
    marker: { size: 6 },
  };
}

export function legendItem(colour, name, value) {
  const item = h("li", h("i", { style: `background: ${colour}` }), name);
  if (value) item.append(h("b", value));
  return item;
}

/** Returns an element whose `show(charts)` keeps each card in place while its data changes. */
export function chartGrid(selector = "div.charts") {
  const grid = h(selector);
  const cardsByTitle = new Map();
  grid.show = (charts) => {
    const cards = [];
    for (const { title, hint, series } of charts) {
      if (!cardsByTitle.has(title)) cardsByTitle.set(title, chartCard(title, hint));
      const card = cardsByTitle.get(title);
      card.show(series);
      cards.push(card);
    }
    const hasNewCards = cards.some((card) => !card.isConnected);
    if (hasNewCards || cards.length !== grid.children.length) fill(grid, cards);
  };
  return grid;
}

function chartCard(title, hint) {
  const legend = h("ul.legend");
  const chart = plot(`${title} by step`, ZOOM_TO_STEPS);
  const card = h("section.card", h("header", h("h2", title), legend), chart);
  if (hint) card.append(h("p.hint", hint));

  card.show = (series) => {
    const needsNoName = series.length === 1 && series[0].name === "training";
    const legendItems = [];
    const traces = [];
    for (const [index, curve] of series.entries()) {
      // Held-out scores have the same colour in every chart.
      const colour = seriesColour(curve.name === "held out" ? 1 : index);
      const name = needsNoName ? "" : curve.name;
      legendItems.push(legendItem(colour, name, formatNumber(curve.last)));
      traces.push(...bandTraces(curve, colour), lineTrace(curve, colour));
    }
    fill(legend, legendItems);
    const endSteps = series.flatMap(({ x }) => [x[0], x.at(-1)]);
    chart.draw(traces, { xaxis: stepAxis(endSteps) });
  };
  return card;
}
