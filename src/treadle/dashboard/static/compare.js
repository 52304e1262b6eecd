// The view of several runs on one chart, with the settings in which they differ.

import { request } from "api";
import { bandTraces, cssVariable, legendItem, lineTrace, plot, seriesColour } from "charts";
import { choice, toggle } from "controls";
import { card, fill, h, problemList, region, table } from "dom";
import { formatNumber } from "format";

const MAX_RUNS_BY_DEFAULT = 12;
const AXIS_TITLES = {
  step: "Step",
  time: "Seconds of training",
  tokens: "Sampled tokens, or environment steps",
};
const AXIS_OPTIONS = [
  ["step", "Step"],
  ["time", "Time"],
  ["tokens", "Tokens"],
];
const BAND_HINT =
  "A band is the 95% confidence interval of the mean over runs, as far as all of them got.";
const FIT_HINT =
  "ScaleRL's sigmoid: start + (ceiling − start) / (1 + (middle / x)^steepness). " +
  "Dashes are not measurements.";

/** Returns the names of the runs that are ticked. Until some are, those like `run` count. */
export function comparedRuns(route, run, runs) {
  let chosen = route.with;
  if (!chosen.length) {
    const similar = runs.filter((other) => other.name !== run.name && areSimilar(run, other));
    chosen = [run, ...similar].slice(0, MAX_RUNS_BY_DEFAULT).map(({ name }) => name);
  }
  return runs.map(({ name }) => name).filter((name) => chosen.includes(name));
}

/** Similar runs have one model or environment, and either both imitate or neither does. */
function areSimilar(run, other) {
  const imitates = ({ algorithm }) => algorithm === "sft";
  return other.subject === run.subject && imitates(other) === imitates(run);
}

export function compareView(route, run, runs) {
  const axis = Object.hasOwn(AXIS_TITLES, route.axis) ? route.axis : "step";
  const parameters = {
    run: comparedRuns(route, run, runs),
    metric: route.metric,
    axis,
    seeds: route.seeds,
    fit: route.fit === "true",
  };
  const problems = problemList();
  const toolbar = region("div.toolbar", ({ metric, metrics }) => [
    choice("Metric", "metric", metrics, metric),
    choice("By", "axis", AXIS_OPTIONS, axis),
    toggle("Group seeds", "seeds", { byDefault: true }),
    toggle("Fit and extrapolate", "fit"),
    h("span.hint", "Tick the runs in the list."),
  ]);
  const chart = comparisonCard(AXIS_TITLES[axis]);
  const fits = region("div.stack", fitTable);
  const differences = region("div.stack", differenceTable);

  async function update() {
    const answer = await request("compare", parameters);
    problems.show(answer.problems);
    toolbar.show({ metric: answer.metric, metrics: answer.metrics });
    chart.show(answer.lines);
    if (parameters.fit) fits.show(answer.lines.map(({ name, fit }) => ({ name, fit })));
    differences.show({ runs: answer.runs, differences: answer.differences });
  }
  return { element: [problems, toolbar, chart, fits, differences], update };
}

function comparisonCard(axisTitle) {
  const legend = h("ul.legend");
  const chart = plot("The runs, compared");
  const hint = h("p.hint");
  const element = h("section.card.tall", h("header", legend), chart, hint);

  element.show = (lines) => {
    const legendItems = [];
    const traces = [];
    const annotations = [];
    for (const [index, line] of lines.entries()) {
      const colour = seriesColour(index);
      legendItems.push(legendItem(colour, line.name, formatNumber(line.y.at(-1))));
      traces.push(...experimentTraces(line, colour));
      if (line.fit) annotations.push(extrapolationLabel(line.fit, colour));
    }
    fill(legend, legendItems);
    const hasSeeds = lines.some((line) => line.seeds.length > 0);
    fill(hint, hasSeeds ? BAND_HINT : "");
    chart.draw(traces, {
      xaxis: { title: { text: axisTitle } },
      hovermode: "closest",
      // While this stays the same, Plotly keeps the user's zoom when new data comes.
      uirevision: "kept",
      annotations,
    });
  };
  return element;
}

/** Returns the traces of one experiment: its band, its seeds, its mean and its fit. */
function experimentTraces(line, colour) {
  function thinTrace(curve, name, style) {
    const trace = lineTrace({ ...curve, name }, colour);
    return { ...trace, mode: "lines", line: { color: colour, ...style } };
  }

  const traces = bandTraces(line, colour);
  for (const [index, seed] of line.seeds.entries()) {
    traces.push({ ...thinTrace(seed, line.runs[index], { width: 1 }), opacity: 0.3 });
  }
  traces.push(lineTrace(line, colour));
  if (line.fit) {
    traces.push(thinTrace(line.fit.seen, "fit", { width: 1.5, dash: "dot" }));
    traces.push(thinTrace(line.fit.beyond, "extrapolated", { width: 1.5, dash: "dash" }));
  }
  return traces;
}

function extrapolationLabel(fit, colour) {
  return {
    text: "extrapolated",
    x: fit.beyond.x.at(-1),
    y: fit.beyond.y.at(-1),
    xanchor: "right",
    yanchor: "bottom",
    yshift: 3,
    showarrow: false,
    bgcolor: cssVariable("card"),
    font: { color: colour },
  };
}

function fitTable(lines) {
  if (!lines.length) return null;
  const headings = ["", "Start", "Ceiling", "Middle", "Steepness", ""];
  return card("Fit", FIT_HINT, table(headings, lines.map(fitRow)));
}

function fitRow({ name, fit }) {
  if (!fit) return [name, "", "", "", "", "Too few points for a fit."];
  const values = [fit.start, fit.ceiling, fit.middle, fit.steepness].map(formatNumber);
  if (fit.is_past_middle) return [name, ...values, "It is past its middle."];
  return [name, ...values, "It has not reached its middle, so the ceiling is a guess."];
}

function differenceTable({ runs, differences }) {
  const title = "Settings that differ";
  const rows = [];
  for (const [setting, values] of Object.entries(differences)) {
    rows.push([h("b", setting), ...values.map((value) => value ?? "–")]);
  }
  if (!rows.length) return card(title, "None.");
  return card(title, null, table(["", ...runs], rows));
}
