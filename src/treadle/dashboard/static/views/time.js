// The view of time: who was doing what, what held each step up, and what was dropped and spent.

import { answerFor } from "answers";
import { isReport } from "api";
import { ZOOM_TO_STEPS, chartCards, legendItem, stepAxis } from "charts";
import { stepToolbar } from "controls";
import { h } from "dom";
import { count, formatBytes, formatDuration, formatNumber, formatShare } from "format";
import { plot, plotlyLabel } from "plot";
import { seriesColour } from "theme";
import { appearance, timelineCard } from "timeline";
import { card, errorNotice, problemNotices, rangeNotice, table, tile } from "widgets";

const WORKER_HEADINGS = [
  "Worker",
  "State",
  "Rollouts a second",
  "Seconds for a version",
  "Rows",
  "Price an hour",
  "Spent",
];

export function timeView(route, run) {
  const timing = answerFor(run, "time", { first: route.first, last: route.last });
  return [
    // A report has the totals of only the whole run.
    !isReport && stepToolbar("The totals are of these steps."),
    errorNotice(timing),
    timing.value && figures(timing.value, route, run),
  ];
}

function figures(answer, route, run) {
  const { problems, timeline, seconds, drops, charts, workers } = answer;
  const secondsCard = barsCard(
    "Where each step's time went",
    "Seconds that the run was held up by each.",
    seconds.map((part) => secondsSeries(part, seconds)),
  );
  const dropsCard = barsCard(
    "Drops by reason",
    "Rows that gave nothing to train on, and episodes that were excluded.",
    drops.map(dropsSeries),
  );
  // A control run has no rows to drop.
  const showsDrops = run.kind === "language" || drops.length > 0;
  return [
    problemNotices(problems),
    rangeNotice(route, run),
    h("div.tiles", totalTiles(answer, showsDrops)),
    timelineCard(timeline),
    h("div.pair", secondsCard, showsDrops && dropsCard),
    h("div.charts", chartCards(charts, route)),
    workerCard(workers),
  ];
}

function sumOfTotals(parts) {
  return parts.reduce((sum, part) => sum + part.total, 0);
}

/** Returns one part's share of all the parts, as a percentage. */
function share(part, parts) {
  return formatShare(part.total / sumOfTotals(parts));
}

function secondsSeries(part, parts) {
  return { x: part.x, y: part.y, ...appearance(part.name), summary: share(part, parts) };
}

function dropsSeries({ x, y, name, total }, index) {
  // The first three colours stand for activities in the chart beside this one.
  return { x, y, name, colour: seriesColour(index + 3), summary: formatNumber(total) };
}

function totalTiles({ seconds, drops, totals, workers }, showsDrops) {
  const evaluating = sumOfTotals(seconds.filter(({ name }) => name === "evaluate"));
  const evaluatingNote = evaluating > 0 && `of which ${formatDuration(evaluating)} evaluating`;
  const tiles = [tile("Time in all", formatDuration(sumOfTotals(seconds)), evaluatingNote)];

  const [longest] = seconds.toSorted((a, b) => b.total - a.total);
  if (longest) {
    const note = `${share(longest, seconds)} of the time`;
    tiles.push(tile("Held up most by", appearance(longest.name).name, note));
  }

  if (showsDrops) tiles.push(dropsTile(drops));

  if (totals.weight_bytes > 0) {
    const note = totals.sent_bytes > 0 && `${formatBytes(totals.sent_bytes)} sent in all`;
    tiles.push(tile("All updates, to one worker", formatBytes(totals.weight_bytes), note));
  }
  if (workers.length) {
    const note = `of ${count(workers.length, "remote worker")}`;
    tiles.push(tile("Cost", formatNumber(totals.cost), note));
  }
  return tiles;
}

function dropsTile(drops) {
  const dropped = sumOfTotals(drops.filter(({ name }) => name.startsWith("dropped")));
  const excluded = sumOfTotals(drops.filter(({ name }) => name.startsWith("excluded")));
  return tile("Rows dropped", formatNumber(dropped), `${count(excluded, "episode")} excluded`);
}

/** Describes a card with bars that are stacked for each step. */
function barsCard(title, hint, series) {
  const legendItems = series.map(({ colour, name, summary }) => legendItem(colour, name, summary));
  const header = h("header", h("h2", title), h("ul.legend", legendItems));
  let chart = h("p.empty", "None in these steps.");
  if (series.length) {
    const xaxis = { ...stepAxis(series[0].x), fixedrange: isReport };
    const layout = { barmode: "stack", bargap: 0.12, xaxis };
    chart = plot(title, series.map(barTrace), layout, ZOOM_TO_STEPS);
  }
  return h("section.card", header, chart, h("p.hint", hint));
}

function barTrace({ x, y, name, colour }) {
  const marker = { color: colour, line: { width: 0 } };
  return { type: "bar", x, y, name: plotlyLabel(name), marker };
}

function workerCard(workers) {
  if (!workers.length) return null;
  const title = "Remote workers";
  const rows = workers.map(workerRow);
  return card(title, "Since the run was last started.", table(title, WORKER_HEADINGS, rows));
}

function workerRow({ name, state, speed, delay, rows, price, spent }) {
  const chip = h(state === "barred" ? "span.chip.odd" : "span.chip", String(state));
  return [String(name), chip, ...[speed, delay, rows, price, spent].map(formatNumber)];
}
