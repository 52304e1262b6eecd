// Charts, drawn by Plotly when they come into sight.

import { isReport } from "api";
import { fill, h, visible } from "dom";
import { figure } from "format";
import { go } from "route";

const COLOURS = 8;
const ready = window.Plotly
  ? Promise.resolve()
  : new Promise((resolve) => document.getElementById("plotly").addEventListener("load", resolve));

export const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
export const colour = (place) => style(`series-${place % COLOURS}`);

/** Plotly reads tags and templates in its labels. */
export const plain = (text) => visible(text).slice(0, 60).replace(/[&<>%]/g, (mark) => `&#${mark.charCodeAt(0)};`);

const watched = new Set();
const sight = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) Object.assign(target, { isInSight: isIntersecting }).paint();
});
const sizes = new ResizeObserver((entries) => {
  for (const { target } of entries) if (target.data && target.isInSight) Plotly.Plots.resize(target);
});

export function forgetRemovedCharts() {
  for (const element of [...watched].filter((own) => !own.isConnected)) {
    watched.delete(element);
    sight.unobserve(element);
    sizes.unobserve(element);
    if (element.data) Plotly.purge(element);
  }
}

function layoutWith({ xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: style("grid"), zeroline: false, automargin: true, exponentformat: "SI" };
  return {
    margin: { l: 44, r: 12, t: 8, b: 24 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: style("sans"), size: 11, color: style("faint") },
    hoverlabel: { bgcolor: style("card"), bordercolor: style("line"), font: { color: style("text") }, namelength: -1 },
    hovermode: "x unified",
    showlegend: false,
    xaxis: { ...axis, showgrid: false, showline: true, linecolor: style("line"), spikethickness: -2, ...xaxis },
    yaxis: { ...axis, fixedrange: true, ticklabelstandoff: 5, hoverformat: ".4~g", ...yaxis },
    ...layout,
  };
}

/** `listeners` are for Plotly's events, by name. */
export function plot(label, listeners = {}) {
  const element = h("div.plot", { role: "img", "aria-label": label });
  let pending;
  element.paint = async () => {
    await ready;
    await new Promise((resolve) => setTimeout(resolve)); // one at a time, so that the page stays responsive
    if (!pending || !element.isInSight || !element.isConnected) return;
    const [[traces, layout], isNew] = [pending, !element.data];
    pending = null;
    await Plotly.react(element, traces, layoutWith(layout), { displayModeBar: false, showTips: false });
    if (isNew) for (const [name, listener] of Object.entries(listeners)) element.on(`plotly_${name}`, listener);
  };
  element.draw = (traces, layout = {}) => {
    pending = [traces, layout];
    element.paint();
    return element;
  };
  watched.add(element);
  sight.observe(element);
  sizes.observe(element);
  return element;
}

/** Dragging across a chart chooses those steps for the whole view. */
export const choosingSteps = {
  relayout({ "xaxis.range[0]": first, "xaxis.range[1]": last, "xaxis.autorange": isReset }) {
    if (isReport) return;
    if (isReset) go({ first: null, last: null });
    else if (first !== undefined && last !== undefined)
      go({ first: Math.max(0, Math.floor(first)), last: Math.max(0, Math.ceil(last)) });
  },
};

/** No ticks between two steps. */
export const stepAxis = (steps) => ({
  hoverformat: ",.0f",
  dtick: Math.max(...steps) - Math.min(...steps) < 8 ? 1 : undefined,
});

export function band({ x, low, high }, shade) {
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  return low ? [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: `${shade}26` }] : [];
}

export function line({ x, y, name }, shade) {
  const mode = x.length < 25 ? "lines+markers" : "lines";
  const dash = x.length < 10 && x.at(-1) - x[0] >= 3 * x.length ? "dot" : "solid"; // nothing is known in between
  return { x, y, name: plain(name), mode, line: { color: shade, width: 1.8, dash }, marker: { size: 6 } };
}

export const key = (shade, name, value) =>
  h("li", h("i", { style: `background: ${shade}` }), name, value && h("b", value));

/** Cards of curves, which stay in place while their data changes. */
export function chartGrid(selector = "div.charts") {
  const [grid, cards] = [h(selector), new Map()];
  grid.show = (charts) => {
    const shown = charts.map(({ title, hint, series }) => {
      if (!cards.has(title)) {
        const [legend, drawing] = [h("ul.legend"), plot(`${title} by step`, choosingSteps)];
        const element = h("section.card", h("header", h("h2", title), legend), drawing, hint && h("p.hint", hint));
        cards.set(title, { element, legend, drawing });
      }
      const { element, legend, drawing } = cards.get(title);
      const shades = series.map(({ name }, place) => colour(name === "held out" ? 1 : place));
      const isPlain = series.length === 1 && series[0].name === "training";
      fill(legend, series.map(({ name, last }, place) => key(shades[place], !isPlain && name, figure(last))));
      drawing.draw(
        series.flatMap((own, place) => [...band(own, shades[place]), line(own, shades[place])]),
        { xaxis: stepAxis(series.flatMap(({ x }) => [x[0], x.at(-1)])) },
      );
      return element;
    });
    if (shown.length !== grid.children.length || shown.some((own) => !own.isConnected)) fill(grid, shown);
  };
  return grid;
}
