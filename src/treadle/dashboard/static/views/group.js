// The view of one episode, beside its row's expected answer and the rest of its group.

import { answerFor } from "answers";
import { segments } from "controls";
import { conversationTree, messageList, sharedOpening } from "conversation";
import { h } from "dom";
import { eventsCard } from "events";
import { capitalised, count, formatNumber, formatSteps } from "format";
import { addressWith } from "route";
import { historyCard } from "row-history";
import { SHADINGS, shadingLegend } from "tokens";
import { controlEpisode } from "trajectory";
import {
  advice,
  card,
  endChip,
  errorNotice,
  loggedChips,
  notice,
  rowName,
  setName,
  signedNumber,
  valueChip,
} from "widgets";

export function groupView(route, run) {
  const answer = answerFor(run, "group", { id: route.id });
  const group = answer.value;
  const backLink = h("a.button", { href: addressWith({ view: "episodes" }) }, "← Episodes");
  if (!group) return [h("div.toolbar", backLink), errorNotice(answer)];

  // While another group is loading, this one does not have the episode.
  const chosen = group.episodes.find(({ id }) => String(id) === route.id) ?? group.episodes[0];
  const source = run.kind === "control" ? setName(group.split) : rowName(group);
  const size = count(group.episodes.length, "episode");
  const title = `${capitalised(formatSteps(group.step))}, ${source}: ${size}`;
  return [
    h("div.toolbar", backLink, h("h2.subject", title)),
    errorNotice(answer),
    run.kind === "control"
      ? controlEpisode(chosen, group, run)
      : languageGroup(chosen, group, route, run),
  ];
}

function languageGroup(chosen, group, route, run) {
  const shading = Object.hasOwn(SHADINGS, route.shade) ? route.shade : "text";
  const prompt = sharedOpening(group.episodes);
  const options = {
    run: run.name,
    shading,
    phrase: route.text,
    step: group.step,
    sharedMessages: prompt.length,
  };
  const promptCard = prompt.length > 0 && card("Prompt", null, messageList(prompt, options));
  const ownCards = [episodeCard(chosen, options, { isChosen: true }), rowCard(chosen, group)];
  const others = group.episodes.filter((episode) => episode !== chosen).toSorted(bestFirst);
  const otherCards = others.map((episode) => episodeCard(episode, options, { isChosen: false }));
  return [
    missingNotice(group),
    shadingToolbar(shading),
    h("div.pair", promptCard ? [promptCard, h("div.stack", ownCards)] : ownCards),
    eventsCard(chosen, route),
    others.length > 0 && h("h2", "The rest of its group, best first"),
    h("div.members", otherCards),
    historyCard(group, run),
  ];
}

/** Orders episodes by reward. Those that have none come last. */
function bestFirst(a, b) {
  if (a.reward === b.reward) return 0;
  return (b.reward ?? -Infinity) - (a.reward ?? -Infinity);
}

function missingNotice({ missing }) {
  const episodes = count(missing, "episode");
  const text = `The run has removed ${episodes} of this group, as keep_episodes says.`;
  return missing > 0 && notice("warning", text);
}

function shadingToolbar(shading) {
  const options = Object.entries(SHADINGS).map(([value, { name }]) => [value, name]);
  return h("div.toolbar", segments("Shading", "shade", options, shading), shadingLegend(shading));
}

/** Describes the row's expected answer and its other columns. */
function rowCard({ answer, columns }, { stores_rows }) {
  const title = "Expected answer";
  if (!stores_rows) return card(title, "Not stored: the run is from before Treadle kept answers.");
  const entries = Object.entries(columns ?? {}).map(([name, text]) => [
    h("dt", name),
    h("dd", text),
  ]);
  return card(
    title,
    answer === null && "The row has none.",
    h("div.content.answer", answer),
    entries.length > 0 && h("dl.columns", entries),
  );
}

function episodeCard(episode, options, { isChosen }) {
  const hasAdvantage = episode.advantage !== null;
  const header = h(
    "header",
    score("Reward ", formatNumber(episode.reward)),
    hasAdvantage && score("Advantage ", signedNumber(episode.advantage)),
    endChip(episode.end_reason, "language"),
  );
  const attributes = { key: episode.id };
  if (isChosen) {
    Object.assign(attributes, { tabindex: -1, "data-arrival": true, "aria-label": "This episode" });
  }
  return h(
    isChosen ? "article.card.member.chosen" : "article.card.member",
    attributes,
    header,
    episodeChips(episode),
    episode.error && h("pre.notice.error", episode.error),
    episode.advice && advice(episode.advice),
    conversationTree(episode, options),
  );
}

function score(label, value) {
  return h("span", h("span.label", label), h("strong", value));
}

function episodeChips(episode) {
  const hasOtherOrigin = episode.origin && episode.origin !== "sampled";
  return h(
    "div.chips",
    valueChip("tokens", episode.length),
    episode.task && valueChip("task", episode.task),
    hasOtherOrigin && h("span.chip.odd", episode.origin),
    episode.hinted && h("span.chip.odd", "hinted"),
    loggedChips(episode),
  );
}
