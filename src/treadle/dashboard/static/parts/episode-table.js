// The table of episodes. On a narrow screen each of its rows becomes a few lines.

import { h } from "dom";
import { formatNumber } from "format";
import { addressWith, goTo } from "route";
import { endChip, phrasePattern, rowName, setName, signedNumber, withHitsMarked } from "widgets";

// The list shows this many characters from the end of a prompt, where the question is.
const PROMPT_CHARACTERS = 120;

export function episodeTable(episodes, route, run) {
  const columns = run.kind === "control" ? controlColumns() : languageColumns(episodes, route.text);
  const headings = columns.map(({ title, isText }) =>
    h(isText ? "th.text" : "th", { scope: "col" }, title),
  );
  const head = h("tr", h("th", { scope: "col" }, "Step"), headings);
  const rows = episodes.map((episode, place) => episodeRow(episode, place, columns, route));
  return h("table.episodes.listing", h("thead", head), h("tbody", rows));
}

function controlColumns() {
  return [
    { title: "Set", cell: ({ split }) => setName(split) },
    { title: "Return", cell: ({ reward }) => h("b", formatNumber(reward)) },
    { title: "Length", cell: ({ length }) => formatNumber(length) },
    { title: "End", cell: ({ end_reason }) => endChip(end_reason, "control") },
  ];
}

function languageColumns(episodes, phrase) {
  const marked = (text) => withHitsMarked(text ?? "", phrase);
  const columns = [
    { title: "Row", cell: rowName },
    { title: "Reward", cell: ({ reward }) => h("b", formatNumber(reward)) },
    { title: "Advantage", cell: ({ advantage }) => advantage !== null && signedNumber(advantage) },
    { title: "Tokens", cell: ({ length }) => formatNumber(length) },
    { title: "End", cell: ({ end_reason }) => endChip(end_reason, "language") },
    { title: "Prompt", isText: true, cell: ({ prompt }) => marked(endOfPrompt(prompt ?? "")) },
    { title: "Last reply", isText: true, cell: ({ completion }) => marked(completion) },
  ];
  if (episodes.some(({ answer }) => answer)) {
    columns.push({ title: "Expected", isText: true, cell: ({ answer }) => answer });
  }
  if (episodes.some((episode) => hasHiddenHit(episode, phrase))) {
    const cell = (episode) =>
      hasHiddenHit(episode, phrase) && [
        h("span.label", `${episode.hit.place}: `),
        marked(episode.hit.excerpt),
      ];
    columns.push({ title: "Found in", isText: true, cell });
  }
  return columns;
}

/** Says whether a search has found its phrase in a text that the other columns do not show. */
function hasHiddenHit({ hit, prompt, completion }, phrase) {
  if (!hit || !phrase?.trim()) return false;
  const pattern = phrasePattern(phrase);
  return !pattern.test(endOfPrompt(prompt ?? "")) && !pattern.test(completion);
}

function episodeRow(episode, place, columns, route) {
  const href = addressWith({ view: "group", id: episode.id });
  const attributes = {
    id: `episode-${episode.id}`,
    href,
    "aria-label": `Step ${episode.step}, ${rowName(episode)}, episode ${episode.member + 1}`,
    "data-place": place,
    // The list is shown at the episode from which the user has come back.
    "data-arrival": String(episode.id) === route.id,
  };
  function onclick({ target }) {
    // A click anywhere in the row opens the episode, unless it has selected text.
    const hasSelectedText = String(getSelection()) !== "";
    if (target.closest("a") || hasSelectedText) return;
    document.getElementById(attributes.id).focus({ preventScroll: true });
    goTo(href);
  }

  const step = h("td", { "data-label": "Step" }, h("a", attributes, formatNumber(episode.step)));
  const cells = columns.map(({ title, isText, cell }) =>
    h(isText ? "td.text" : "td", { "data-label": title }, cell(episode)),
  );
  return h("tr", { key: episode.id, onclick }, step, cells);
}

function endOfPrompt(prompt) {
  if (prompt.length <= PROMPT_CHARACTERS) return prompt;
  const fromWholeWord = prompt.slice(-PROMPT_CHARACTERS).replace(/^\S* /, " ");
  return `…${fromWholeWord}`;
}
