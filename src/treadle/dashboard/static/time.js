// The view of time: who was doing what, what held each step up, and what was dropped and spent.

import { request } from "api";
import {
  ZOOM_TO_STEPS,
  chartGrid,
  cssVariable,
  legendItem,
  plot,
  plotlyLabel,
  seriesColour,
  stepAxis,
} from "charts";
import { stepToolbar } from "controls";
import { card, fill, h, problemList, region, table, tile } from "dom";
import { count, formatBytes, formatDuration, formatNumber } from "format";

const LANE_PIXELS = 34;
const AXIS_PIXELS = 50;
const ACTIVITIES = {
  sample: { name: "sampling", variable: "series-0" },
  reward: { name: "rewards and tasks", variable: "series-1" },
  learn: { name: "learning", variable: "series-2" },
  weights: { name: "moving weights", variable: "series-3" },
  evaluate: { name: "evaluating", variable: "series-5" },
  wait: { name: "waiting", variable: "idle" },
  parked: { name: "parked", variable: "grid" },
  other: { name: "saving and logging", variable: "series-4" },
};
const WORKER_HEADINGS = [
  "Worker",
  "State",
  "Rollouts a second",
  "Seconds for a version",
  "Rows",
  "Price an hour",
  "Spent",
];

/** Returns the name and the colour with which an activity is shown. */
function appearance(activity) {
  if (!Object.hasOwn(ACTIVITIES, activity)) return { name: activity, colour: cssVariable("faint") };
  const { name, variable } = ACTIVITIES[activity];
  return { name, colour: cssVariable(variable) };
}

function sumOfTotals(parts) {
  return parts.reduce((sum, part) => sum + part.total, 0);
}

/** Returns one part's share of all the parts, as a percentage. */
function share(part, parts) {
  return `${Math.round((100 * part.total) / sumOfTotals(parts))}%`;
}

export function timeView(route, run) {
  const problems = problemList();
  const tiles = region("div.tiles", totalTiles);
  const timeline = timelineCard();
  const secondsCard = barsCard(
    "Where each step's time went",
    "Seconds that the step was held up by each.",
  );
  const dropsCard = barsCard(
    "Drops by reason",
    "Rows that gave nothing to train on, and episodes that were excluded.",
  );
  const charts = chartGrid();
  const workerList = region("div.stack", workerTable);

  async function update() {
    const answer = await request("time", { run: run.name, first: route.first, last: route.last });
    const { seconds, evaluating, drops, totals, workers } = answer;
    problems.show(answer.problems);
    tiles.show({ seconds, evaluating, drops, totals, workers });
    timeline.show(answer.timeline);
    secondsCard.show(seconds.map((part) => secondsSeries(part, seconds)));
    dropsCard.show(drops.map(dropsSeries));
    charts.show(answer.charts);
    workerList.show(workers);
  }
  const bars = h("div.pair", secondsCard, dropsCard);
  const element = [problems, tiles, stepToolbar(route), timeline, bars, charts, workerList];
  return { element, update };
}

function secondsSeries(part, parts) {
  return { x: part.x, y: part.y, ...appearance(part.name), summary: share(part, parts) };
}

function dropsSeries({ x, y, name, total }, index) {
  // The first three colours stand for activities in the chart beside this one.
  return { x, y, name, colour: seriesColour(index + 3), summary: formatNumber(total) };
}

function totalTiles({ seconds, evaluating, drops, totals, workers }) {
  let evaluatingNote = "";
  if (evaluating) evaluatingNote = `and ${formatDuration(evaluating)} evaluating`;
  const tiles = [tile("Training time", formatDuration(sumOfTotals(seconds)), evaluatingNote)];

  const [longest] = seconds.toSorted((a, b) => b.total - a.total);
  if (longest) {
    const note = `${share(longest, seconds)} of the time`;
    tiles.push(tile("Held up most by", appearance(longest.name).name, note));
  }

  const dropped = sumOfTotals(drops.filter(({ name }) => name.startsWith("dropped")));
  const excluded = sumOfTotals(drops.filter(({ name }) => name.startsWith("excluded")));
  tiles.push(tile("Rows dropped", formatNumber(dropped), `${count(excluded, "episode")} excluded`));

  if (totals.weight_bytes > 0) {
    let note = "";
    if (totals.sent_bytes) note = `${formatBytes(totals.sent_bytes)} sent in all`;
    tiles.push(tile("All updates, to one worker", formatBytes(totals.weight_bytes), note));
  }
  if (workers.length) {
    const note = `of ${count(workers.length, "remote worker")}`;
    tiles.push(tile("Cost", formatNumber(totals.cost), note));
  }
  return tiles;
}

function timelineCard() {
  const legend = h("ul.legend");
  const chart = plot("What each process was doing, by time");
  const hint = h("p.hint");
  const element = h("section.card", h("header", h("h2", "Timeline"), legend), chart, hint);

  element.show = (timeline) => {
    chart.hidden = !timeline;
    if (!timeline) {
      fill(hint, "The run folder has no timeline for these steps. Only the newest are kept.");
      return;
    }
    const spans = timeline.spans.map(namedSpan);
    const traces = [];
    const legendItems = [];
    for (const [activity, activitySpans] of Map.groupBy(spans, (span) => span.activity)) {
      const { name, colour } = appearance(activity);
      traces.push(timelineTrace(activitySpans, name, colour));
      legendItems.push(legendItem(colour, name));
    }
    const layout = timelineLayout(timeline.lanes);
    chart.style.height = `${layout.height}px`;
    chart.draw(traces, layout);
    fill(legend, legendItems);
    fill(hint, timelineHint(timeline));
  };
  return element;
}

/** Names the fields of a span, which the server sends as a list. Its times are in seconds. */
function namedSpan([lane, activity, start, length, step]) {
  return { lane, activity, start, length, step };
}

function timelineTrace(spans, name, colour) {
  const describe = (span) =>
    `${plotlyLabel(name)}, ${formatDuration(span.length)}, step ${span.step}`;
  return {
    type: "bar",
    orientation: "h",
    y: spans.map((span) => span.lane),
    base: spans.map((span) => span.start),
    x: spans.map((span) => span.length),
    width: 0.72,
    hovertext: spans.map(describe),
    hoverinfo: "text",
    marker: { color: colour, line: { width: 0 } },
  };
}

function timelineLayout(lanes) {
  return {
    height: AXIS_PIXELS + LANE_PIXELS * lanes.length,
    barmode: "overlay",
    hovermode: "closest",
    // While this stays the same, Plotly keeps the user's zoom when new data comes.
    uirevision: "kept",
    xaxis: { ticksuffix: " s", showgrid: true, exponentformat: "none" },
    yaxis: {
      tickvals: [...lanes.keys()],
      ticktext: lanes.map((lane) => `${plotlyLabel(lane)} `),
      showgrid: false,
      // The range runs downwards, so that the first lane is at the top.
      range: [lanes.length - 0.5, -0.5],
    },
  };
}

function timelineHint({ steps, hidden }) {
  const [first, last] = steps;
  let text = `Steps ${formatNumber(first)} to ${formatNumber(last)}.`;
  if (hidden > 0) text += ` ${count(hidden, "more worker")} not shown.`;
  return text;
}

/** Returns a card whose `show(series)` draws bars that are stacked for each step. */
function barsCard(title, hint) {
  const legend = h("ul.legend");
  const chart = plot(title, ZOOM_TO_STEPS);
  const placeholder = h("p.empty", "None in these steps.");
  const header = h("header", h("h2", title), legend);
  const element = h("section.card", header, chart, placeholder, h("p.hint", hint));

  element.show = (series) => {
    const isEmpty = series.length === 0;
    chart.hidden = isEmpty;
    placeholder.hidden = !isEmpty;
    const legendItems = series.map(({ colour, name, summary }) =>
      legendItem(colour, name, summary),
    );
    fill(legend, legendItems);
    if (isEmpty) return;
    const layout = { barmode: "stack", bargap: 0.12, xaxis: stepAxis(series[0].x) };
    chart.draw(series.map(barTrace), layout);
  };
  return element;
}

function barTrace({ x, y, name, colour }) {
  const marker = { color: colour, line: { width: 0 } };
  return { type: "bar", x, y, name: plotlyLabel(name), marker };
}

function workerTable(workers) {
  if (!workers.length) return null;
  const rows = workers.map(workerRow);
  return card("Remote workers", "Since the run was last started.", table(WORKER_HEADINGS, rows));
}

function workerRow({ name, state, speed, delay, rows, price, spent }) {
  const chip = h("span.chip", String(state));
  chip.classList.toggle("odd", state === "barred");
  return [String(name), chip, ...[speed, delay, rows, price, spent].map(formatNumber)];
}
