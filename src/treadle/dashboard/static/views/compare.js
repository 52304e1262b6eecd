// The view of several runs on one chart, with the settings in which they differ.

import { follow } from "answers";
import { apiUrl, isReport, request } from "api";
import { ZOOM_TO_RANGE, bandTraces, legendItem, lineTrace, zoomedAxis } from "charts";
import { choice, resetButton, toggle } from "controls";
import { h } from "dom";
import { count, formatDuration, formatInterval, formatNumber, formatSteps } from "format";
import { plot } from "plot";
import { taskTables, tickedRuns } from "runs";
import { cssVariable, seriesColour } from "theme";
import { card, errorNotice, notice, problemNotices, table } from "widgets";

// Each axis has a name in the menu, a title, and words for a place on it: for Plotly, and as text.
const AXES = {
  step: { name: "Step", title: "Step", hover: "step %{x:,.0f}", place: formatSteps },
  time: { name: "Time", title: "Seconds of training", hover: "%{x:,.0f} s", place: formatDuration },
  tokens: {
    name: "Tokens",
    title: "Sampled tokens, or environment steps",
    hover: "%{x:,.0f} tokens or environment steps",
    place: (x) => `${formatNumber(x)} tokens or environment steps`,
  },
};
const METRIC_TITLES = new Map([
  ["reward", "Training reward or return"],
  ["eval_reward", "Held-out reward or return"],
  ["validation_reward", "Validation reward"],
]);
// The vertical axis reaches beyond the curves by this share of their range.
const MARGIN = 0.08;
const SEEDS_HINT =
  "A thick line is the mean over seeds, with its 95% interval in brackets. " +
  "From three seeds on that is also a band, which may reach beyond the chart. " +
  "A seed that has finished sooner counts with its last value. " +
  "An unfinished seed that is behind the others has its own line.";
const FIT_HINT =
  "ScaleRL's sigmoid: start + (ceiling − start) / (1 + (middle / x)^steepness). " +
  "Dashes are not measurements.";

export function compareView(route, runs) {
  const names = comparedRuns(route, runs);
  const { metric, axis, seeds, fit } = route;
  const query = { run: names, metric, axis, seeds, fit };
  const stamps = runs.filter(({ name }) => names.includes(name)).map(({ stamp }) => stamp);
  async function* load() {
    yield await request("compare", query);
  }
  const comparison = follow("compare", { subject: query, version: stamps, load });
  const answer = comparison.value;

  const href = apiUrl("comparison-report", query);
  const saveLink = !isReport && h("a.button", { href, download: true }, "Save report");
  return [
    h("header.heading", h("h1", `Comparison of ${count(names.length, "run")}`), saveLink),
    toolbar(answer),
    errorNotice(comparison),
    answer && problemNotices(answer.problems),
    mixedTasksNotice(names, runs),
    answer && comparisonCard(answer),
    answer && fitCard(answer),
    answer && differenceCard(answer),
    isReport ? null : taskTables(route, runs, names),
  ];
}

/** Returns the runs that are ticked. Until some are, it returns those of one task. */
function comparedRuns(route, runs) {
  if (isReport) return runs.map(({ name }) => name);
  if (route.with.length) return tickedRuns(route);
  const readable = runs.filter(({ task_id }) => task_id);
  const example = readable.find(({ name }) => name === route.run) ?? readable[0];
  return readable.filter(({ task_id }) => task_id === example.task_id).map(({ name }) => name);
}

function mixedTasksNotice(names, runs) {
  const compared = runs.filter(({ name, task_id }) => task_id && names.includes(name));
  const tasks = new Set(compared.map(({ task_id }) => task_id));
  const text = "These runs differ in their task, rows or scoring, so their scores may not compare.";
  return tasks.size > 1 && notice("info", text);
}

function toolbar(answer) {
  const axes = Object.entries(AXES).map(([value, { name }]) => [value, name]);
  const choices = [
    choice("Metric", "metric", answer?.metrics ?? [], answer?.metric),
    choice("By", "axis", axes, "step"),
    toggle("Group seeds", "seeds", { byDefault: true }),
    toggle("Fit and extrapolate", "fit"),
  ];
  return h("div.toolbar", !isReport && choices, resetButton("Reset zoom", ["from", "to"]));
}

function comparisonCard({ runs, lines, metric, axis }) {
  if (!runs.length) return notice("info", "Tick the runs to compare, in the tables below.");
  // The notices above say which runs lack the metric.
  if (!lines.length) return null;
  const legendItems = [];
  const traces = [];
  const annotations = [];
  for (const [index, line] of lines.entries()) {
    const colour = seriesColour(index);
    legendItems.push(lineLegend(line, colour, AXES[axis]));
    traces.push(...experimentTraces(line, colour, AXES[axis]));
    if (line.fit) annotations.push(extrapolationLabel(line.fit, colour));
  }
  const layout = {
    xaxis: { title: { text: AXES[axis].title }, ...zoomedAxis() },
    yaxis: { range: rangeOfCurves(traces) },
    hovermode: "closest",
    annotations,
  };
  const hasSeeds = lines.some((line) => line.seeds.length > 0);
  return h(
    "section.card.tall",
    h("header", h("h2", METRIC_TITLES.get(metric) ?? metric)),
    h("ul.legend", legendItems),
    plot("The runs, compared", traces, layout, ZOOM_TO_RANGE),
    h("p.hint", hasSeeds && SEEDS_HINT),
  );
}

function lineLegend({ name, last, states }, colour, axis) {
  const isUnfinished = states.length === 1 && !["finished", "unknown"].includes(states[0]);
  const label = isUnfinished ? `${name} (${states[0]})` : name;
  if (!last) return legendItem(colour, label, "", "have no stretch in common");
  const interval = last.interval ? `(${formatInterval(last.interval)}) ` : "";
  let place = axis.place(last.x);
  if (last.earliest_end < last.x) {
    place = `their ends, from ${axis.place(last.earliest_end)} to ${place}`;
  }
  return legendItem(colour, label, formatNumber(last.mean), `${interval}at ${place}`);
}

/** Returns the range of all lines, without their bands, which are very wide with few seeds. */
function rangeOfCurves(traces) {
  let low = Infinity;
  let high = -Infinity;
  for (const { y } of traces.filter(({ fill }) => !fill)) {
    low = Math.min(low, ...y);
    high = Math.max(high, ...y);
  }
  const margin = MARGIN * (high - low || Math.abs(high) || 1);
  return [low - margin, high + margin];
}

/** The interval of two seeds is over 12 times as wide as their gap, and would hide the curves. */
function hasBand({ seeds }) {
  return seeds.length > 2;
}

/** Returns the traces of one experiment: its band, its seeds, its mean and its fit. */
function experimentTraces(line, colour, axis) {
  function thinTrace(curve, name, style) {
    const trace = lineTrace({ ...curve, name }, colour, axis.hover);
    return { ...trace, mode: "lines", line: { color: colour, ...style } };
  }

  const traces = hasBand(line) ? bandTraces(line, colour) : [];
  for (const [index, seed] of line.seeds.entries()) {
    traces.push({ ...thinTrace(seed, line.runs[index], { width: 1 }), opacity: 0.3 });
  }
  traces.push(lineTrace(line, colour, axis.hover));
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

function fitCard({ lines, has_fits }) {
  if (!has_fits || !lines.length) return null;
  const headings = ["Runs", "Start", "Ceiling", "Middle", "Steepness", "Note"];
  return card("Fit", FIT_HINT, table("Fit", headings, lines.map(fitRow)));
}

function fitRow({ name, fit }) {
  if (!fit) return [name, "", "", "", "", "Too few points for a fit."];
  const values = [fit.start, fit.ceiling, fit.middle, fit.steepness].map(formatNumber);
  if (fit.is_past_middle) return [name, ...values, "It is past its middle."];
  return [name, ...values, "It has not reached its middle, so the ceiling is a guess."];
}

function differenceCard({ runs, differences }) {
  const title = "Settings that differ";
  const rows = [];
  for (const [setting, values] of Object.entries(differences)) {
    rows.push([h("b", setting), ...values.map((value) => value ?? "–")]);
  }
  if (!rows.length) return card(title, "None.");
  return card(title, null, table(title, ["Setting", ...runs], rows));
}
