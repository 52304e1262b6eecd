// The element in which Plotly draws a chart, once it is in sight.

import { escapeControls, h } from "dom";
import { cssVariable } from "theme";

const MAX_LABEL_LENGTH = 60;
const CONFIG = { displayModeBar: false, showTips: false, doubleClick: "autosize" };
const EVENTS = ["click", "relayout"];

let plotlyLoading = null;

/** Loads Plotly's script, which is large, when the first chart needs it. */
function loadPlotly() {
  plotlyLoading ??= new Promise((resolve) => {
    const script = document.createElement("script");
    script.src = document.querySelector("meta[name=plotly]").content;
    script.onload = resolve;
    // The next chart tries again.
    script.onerror = () => (plotlyLoading = null);
    document.head.append(script);
  });
  return plotlyLoading;
}

/** Describes a chart. The listeners are for Plotly's events `click` and `relayout`. */
export function plot(label, traces, layout = {}, listeners = {}) {
  const attributes = {
    role: "img",
    "aria-label": label,
    style: layout.height && `height: ${layout.height}px`,
    chart: { figure: { traces, layout: themedLayout(layout) }, listeners },
  };
  return h("treadle-plot.plot", attributes);
}

/** Escapes text for Plotly, which reads tags and templates in its labels. */
export function plotlyLabel(text) {
  const shortText = escapeControls(text).slice(0, MAX_LABEL_LENGTH);
  return shortText.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
}

class PlotElement extends HTMLElement {
  #listeners = {};
  // The figure that is wanted and the one that is drawn, as JSON, since Plotly changes its inputs.
  #wantedJson = null;
  #paintedJson = null;
  #isInSight = false;
  #observers = [
    new IntersectionObserver((entries) => {
      this.#isInSight = entries.at(-1).isIntersecting;
      this.#paint();
    }),
    new ResizeObserver(() => {
      if (this.#paintedJson && this.offsetWidth > 0) Plotly.Plots.resize(this);
    }),
  ];

  constructor() {
    super();
    // Plotly would take a swipe for a zoom, and keep the page from scrolling.
    const hideFromPlotly = (event) => event.stopPropagation();
    for (const name of ["touchstart", "touchmove", "touchend"]) {
      this.addEventListener(name, hideFromPlotly, { capture: true, passive: true });
    }
  }

  set chart({ figure, listeners }) {
    this.#listeners = listeners;
    this.#wantedJson = JSON.stringify(figure);
    if (this.#wantedJson !== this.#paintedJson) this.#paint();
  }

  connectedCallback() {
    for (const observer of this.#observers) observer.observe(this);
  }

  disconnectedCallback() {
    for (const observer of this.#observers) observer.disconnect();
    if (this.#paintedJson) Plotly.purge(this);
    this.#paintedJson = null;
  }

  async #paint() {
    if (!this.#isInSight) return;
    await loadPlotly();
    // Each chart is painted in a task of its own, so that the page stays responsive.
    await new Promise((resolve) => setTimeout(resolve));
    if (!this.#isInSight || !this.isConnected || this.#wantedJson === this.#paintedJson) return;
    const isFirstTime = !this.#paintedJson;
    this.#paintedJson = this.#wantedJson;
    const { traces, layout } = JSON.parse(this.#wantedJson);
    Plotly.react(this, traces, layout, CONFIG);
    if (!isFirstTime) return;
    for (const name of EVENTS) {
      this.on(`plotly_${name}`, (event) => this.#listeners[name]?.(event));
    }
  }
}

customElements.define("treadle-plot", PlotElement);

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
