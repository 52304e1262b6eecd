// The view that lists episodes, with its filters.

import { answerFor, retryFailures } from "answers";
import { apiUrl, isReport } from "api";
import { button, choice, input, resetButton, showMore, stepRange, wantedRows } from "controls";
import { h } from "dom";
import { episodeCount, episodeList, showNewEpisodes } from "episode-list";
import { episodeTable } from "episode-table";
import { capitalised, count, formatNumber, formatSteps } from "format";
import { endName, errorNotice, removalText, scoreName, setName } from "widgets";

const FILTERS = [
  "first",
  "last",
  "least",
  "most",
  "split",
  "row",
  "end",
  "task",
  "role",
  "text",
  "within",
  "order",
];
const PLACES_TO_SEARCH = [
  ["", "Everything"],
  ["replies", "Replies"],
  ["prompts", "Prompts"],
];

export function episodesView(route, run) {
  const selection = { run: run.name };
  for (const name of FILTERS) selection[name] = route[name];
  const facets = answerFor(run, "facets");
  if (!facets.value) return errorNotice(facets);

  const list = episodeList(selection, wantedRows(route), facets.value.newest);
  const total = episodeCount(selection, list);
  const href = apiUrl("export", selection);
  const exportLink = h("a.button", { href, download: true }, "Export JSONL");
  const hasNews = list.value && list.value.newest !== facets.value.newest;
  const newsButton = h("button.inline", { onclick: showNewEpisodes }, "Show the new ones");
  return [
    !isReport && h("div.toolbar", filterControls(facets.value.labels, route, run), exportLink),
    h(
      "p",
      h("b.total", { role: "status" }, totalText(total)),
      h("span.hint", ` ${holdingsText(facets.value)} `),
      hasNews && newsButton,
    ),
    h("div.card.flush", episodeTable(list.value?.episodes ?? [], route, run), foot(list)),
  ];
}

function totalText(total) {
  if (!total) return "";
  const episodes = count(total.count, "episode");
  return total.isFinal ? `${episodes} in all.` : `${episodes} so far…`;
}

function holdingsText({ removed, first, last }) {
  if (isReport) {
    return "They are a sample: from all over the run, and held-out rows before and after.";
  }
  if (first === null) return `The run holds no episodes. ${removalText(removed)}`;
  return removalText(removed) || `The run holds ${formatSteps(first, last)}.`;
}

function foot({ value, error, isLoading, isOfSubject }) {
  const shownRows = value?.episodes.length ?? 0;
  function loadMore() {
    retryFailures();
    showMore(shownRows);
  }
  let text = "";
  if (isLoading) text = "Looking…";
  else if (!error && shownRows === 0) text = "No episode matches.";
  const hasMore = isOfSubject && value.next;
  const moreButton = button(error ? "Try again" : "Show more", loadMore, { id: "more" });
  return h("div.foot", errorNotice({ error }), text, hasMore && moreButton);
}

function filterControls(labels, route, run) {
  const score = scoreName(run.kind);
  const orders = [
    ["", "Newest"],
    ["oldest", "Oldest"],
    ["best", `Highest ${score}`],
    ["worst", `Lowest ${score}`],
  ];
  const search = [
    input("Search", "text", { type: "search", placeholder: "A word or a phrase" }),
    choice("In", "within", PLACES_TO_SEARCH),
  ];
  return [
    run.kind === "language" && search,
    stepRange(),
    input(`${capitalised(score)} from`, "least"),
    input(`${capitalised(score)} to`, "most"),
    labelChoice("Set", "split", labels.split, setName),
    labelChoice("Task", "task", labels.task),
    labelChoice("Role", "role", labels.role),
    labelChoice("End", "end", labels.end_reason, (reason) => endName(reason, run.kind)),
    choice("Order", "order", orders),
    route.row && resetButton(`Row ${formatNumber(Number(route.row) + 1)} ✕`, ["row"]),
    resetButton("Clear", FILTERS),
  ];
}

/** Describes a menu of the values that the run's episodes have, if they have any. */
function labelChoice(label, name, values = [], nameOf = String) {
  if (!values.length) return null;
  return choice(label, name, [["", "All"], ...values.map((value) => [value, nameOf(value)])]);
}
