// The view of a group: its episodes side by side, and their row across training.

import { isReport, request } from "api";
import { bandTraces, cssVariable, lineTrace, plot, seriesColour, stepAxis } from "charts";
import { conversationTree, messageList, sharedOpening } from "conversation";
import { card, fill, h } from "dom";
import { advantageLabel, endChip, rowName } from "episodes";
import { count, formatNumber } from "format";
import { address, addressWith, navigate } from "route";
import { SHADINGS, shadingLegend } from "tokens";

export function groupView(route, run) {
  const element = h("div.stack");
  async function update() {
    // A group never changes, so it is loaded only once.
    if (element.children.length) return;
    const group = await request("group", { run: run.name, id: route.id });
    fill(element, groupParts(group, route, run));
  }
  return { element, update };
}

function groupParts(group, route, run) {
  const shading = Object.hasOwn(SHADINGS, route.shade) ? route.shade : "text";
  const prompt = sharedOpening(group.episodes);
  const options = { run: run.name, shading, step: group.step, sharedMessages: prompt.length };

  const cards = [];
  if (prompt.length) cards.push(card("Prompt", null, messageList(prompt, options)));
  if (group.history.length > 1) cards.push(historyCard(group, run));
  const parts = [heading(group, run), h("div.pair", cards)];

  const hasText = group.episodes.some(({ threads }) => threads.length > 0);
  if (hasText) parts.push(h("div.toolbar", shadingChoice(shading), shadingLegend(shading)));

  const members = [];
  for (const episode of group.episodes.toSorted(bestFirst)) {
    const member = episodeCard(episode, options);
    member.classList.toggle("chosen", episode.id === Number(route.id));
    members.push(member);
  }
  parts.push(h("div.members", members));
  return parts;
}

/** Orders episodes by reward. Those that have none come last. */
function bestFirst(a, b) {
  if (a.reward === b.reward) return 0;
  return (b.reward ?? -Infinity) - (a.reward ?? -Infinity);
}

function heading(group, run) {
  const source = run.kind === "control" ? group.split : rowName(group);
  const size = count(group.episodes.length, "episode");
  const toolbar = h(
    "div.toolbar",
    h("a.button", { href: addressWith({ view: "episodes", id: null }) }, "← Episodes"),
    h("h2.grow", `Step ${formatNumber(group.step)}, ${source}: ${size}`),
  );
  if (group.history.length === 1) toolbar.append(h("span.hint", "This row has come up only once."));
  return toolbar;
}

function shadingChoice(chosen) {
  const links = [];
  for (const [shading, { name }] of Object.entries(SHADINGS)) {
    const attributes = { id: `shade-${shading}`, href: addressWith({ shade: shading }) };
    if (shading === chosen) attributes["aria-current"] = "true";
    links.push(h("a", attributes, name));
  }
  return h("nav.segments", { "aria-label": "Shading" }, links);
}

function historyCard(group, run) {
  const hint = "Its mean reward and range, each time it came up.";
  const element = card("This row across training", hint, historyChart(group));
  if (!isReport) element.append(historyButtons(group, run));
  return element;
}

function historyChart(group) {
  const visits = group.history.filter(({ reward }) => reward !== null);
  const curve = {
    name: "mean reward",
    x: visits.map((visit) => visit.step),
    y: visits.map((visit) => visit.reward),
    low: visits.map((visit) => visit.least),
    high: visits.map((visit) => visit.most),
  };
  const thisStep = {
    type: "line",
    x0: group.step,
    x1: group.step,
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color: cssVariable("faint"), width: 1, dash: "dot" },
  };
  function openVisit({ points }) {
    if (!isReport) navigate({ id: visits[points[0].pointIndex].id });
  }

  const chart = plot("This row's reward by step", { click: openVisit });
  const colour = seriesColour(0);
  const traces = [...bandTraces(curve, colour), lineTrace(curve, colour)];
  chart.draw(traces, { xaxis: stepAxis(curve.x), shapes: [thisStep] });
  return chart;
}

function historyButtons({ history, step, split, row }, run) {
  const index = history.findIndex((visit) => visit.step === step);
  const earlier = history[index - 1];
  const later = history[index + 1];
  const buttons = [];
  if (earlier) {
    const href = addressWith({ id: earlier.id });
    buttons.push(h("a.button", { id: "earlier", href }, `← Step ${formatNumber(earlier.step)}`));
  }
  if (later) {
    const href = addressWith({ id: later.id });
    buttons.push(h("a.button", { id: "later", href }, `Step ${formatNumber(later.step)} →`));
  }
  const rowEpisodes = address({ view: "episodes", run: run.name, split, row });
  buttons.push(h("a.button", { href: rowEpisodes }, "All its episodes"));
  return h("div.toolbar", buttons);
}

function episodeCard(episode, options) {
  const scores = [score("Reward ", formatNumber(episode.reward))];
  if (episode.advantage !== null) {
    scores.push(score("Advantage ", advantageLabel(episode.advantage)));
  }
  const parts = [h("header", scores, endChip(episode.end_reason)), episodeChips(episode)];
  if (episode.error) parts.push(h("pre.notice.error", episode.error));
  return h("article.card.member", parts, conversationTree(episode, options));
}

function score(label, value) {
  return h("span", h("span.label", label), h("strong", value));
}

function episodeChips(episode) {
  const chips = [valueChip("length", episode.length ?? "")];
  if (episode.task) chips.push(valueChip("task", episode.task));
  if (episode.origin && episode.origin !== "sampled") {
    chips.push(h("span.chip.odd", episode.origin));
  }
  if (episode.hinted) chips.push(h("span.chip.odd", "hinted"));
  for (const [name, value] of Object.entries({ ...episode.logged, ...episode.parts })) {
    chips.push(valueChip(name, value));
  }
  return h("div.chips", chips);
}

function valueChip(name, value) {
  return h("span.chip", name, " ", h("b", valueText(value)));
}

/** Returns the text for a value of any kind that a task or a reward logged. */
function valueText(value) {
  if (typeof value === "number") return formatNumber(value);
  if (typeof value === "string") return value;
  return JSON.stringify(value);
}
