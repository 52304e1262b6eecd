// The view of the evaluations that `treadle eval` has added to a run.

import { breakdownCards, comparisonParts } from "analysis";
import { answerFor } from "answers";
import { isReport } from "api";
import { fold, listFoot, segments, wantedRows } from "controls";
import { h } from "dom";
import { capitalised, count, formatNumber, formatSteps, formatTime } from "format";
import { labelCards } from "labels";
import { addressWith } from "route";
import {
  card,
  errorNotice,
  markedReply,
  meanWithInterval,
  notice,
  problemNotices,
  scoreName,
  scoredBy,
  table,
} from "widgets";

const NONE_YET = "There are none yet. Each treadle eval of this run is added here.";
const TRAINING_ROWS = "These are training rows, so this is not a held-out score.";
const ROW_KINDS = ["wrong", "right", "all"];

export function evaluationsView(route, run) {
  const list = answerFor(run, "evaluations");
  if (!list.value) return errorNotice(list);
  const { evaluations, problems } = list.value;
  if (!evaluations.length) return [problemNotices(problems), notice("info", NONE_YET)];

  const name = route.name ?? evaluations[0].name;
  const chosen = answerFor(run, "evaluation", { name, rows: route.rows, shown: wantedRows(route) });
  return [
    problemNotices(problems),
    listCard(evaluations, name, run),
    errorNotice(chosen),
    chosen.value && details(chosen.value, route),
  ];
}

function modelText(step) {
  return step === null ? "an unknown step" : formatSteps(step);
}

function listCard(evaluations, chosenName, run) {
  const rows = evaluations.map((evaluation) => {
    const { name, time, step, scored_on, rows, episodes, are_training_rows } = evaluation;
    const attributes = {
      href: addressWith({ name, rows: null, shown: null }),
      "aria-current": name === chosenName && "true",
    };
    const rowNoun = are_training_rows ? "training row" : "row";
    const size = rows ? count(rows, rowNoun) : count(episodes, "episode");
    return [
      isReport ? formatTime(time) : h("a", attributes, formatTime(time)),
      meanWithInterval(evaluation),
      modelText(step),
      [scored_on, h("span.hint", `, ${size}${scoredBy(evaluation, run)}`)],
    ];
  });
  const headings = ["When", capitalised(scoreName(run.kind)), "Model of", "Scored on"];
  const hint = "Made with treadle eval. The means have 95% intervals.";
  return card("Evaluations", hint, table("Evaluations", headings, rows));
}

function details({ time, step, scored_on, result, counts, shown }, route) {
  return [
    h("h2.subject", `${scored_on}, ${formatTime(time)}`),
    result.trained_rows > 0 && notice("warning", TRAINING_ROWS),
    h("p.hint", notes(result).join(" ")),
    result.comparison && comparisonParts(result),
    result.by && breakdownCards(result.by),
    result.labels && labelCards(result.labels, { when: `at ${modelText(step)}` }),
    counts.all > 0 && rowList(counts, shown, route),
    problemNotices(result.warnings ?? []),
    fold("All figures", "figures", () => figuresCard(result)),
  ];
}

/** Returns sentences on how a language model's rows were chosen, sampled and judged. */
function notes({ pass_threshold, samples, temperature, trained_rows_left_out }) {
  const sentences = [];
  if (typeof pass_threshold === "number") {
    sentences.push(`A reply is right if its reward is at least ${formatNumber(pass_threshold)}.`);
  }
  if (temperature > 0) sentences.push(`The temperature was ${temperature}.`);
  if (samples > 1) {
    sentences.push(`Each row was sampled ${samples} times, and is listed once for each reply.`);
  }
  if (trained_rows_left_out) {
    sentences.push(`Left out: ${count(trained_rows_left_out, "training row")}.`);
  }
  return sentences;
}

function figuresCard(result) {
  const rows = [];
  for (const [name, mean] of Object.entries(result)) {
    const interval = result.intervals?.[name];
    if (typeof mean === "number") rows.push([name, meanWithInterval({ mean, interval })]);
  }
  return h("div.card", table("All figures", ["Figure", "Value"], rows));
}

function rowList(counts, shown, route) {
  // A report holds only the wrong rows.
  const kind = ROW_KINDS.includes(route.rows) && !isReport ? route.rows : "wrong";
  const options = ROW_KINDS.map((name) => [
    name,
    `${capitalised(name)} ${formatNumber(counts[name])}`,
  ]);
  const headings = ["Prompt", "Expected", "Reply"].map((title) =>
    h("th.text", { scope: "col" }, title),
  );
  const head = h("tr", h("th", { scope: "col" }, "Place"), headings);
  return [
    isReport
      ? h("h2", "The wrong rows")
      : h("div.toolbar", segments("Rows", "rows", options, kind)),
    h(
      "div.card.flush",
      h("table.replies.listing", h("thead", head), h("tbody", shown.map(scoredRow))),
      listFoot(shown.length, counts[kind], { canShowMore: !isReport }),
    ),
  ];
}

/** Returns a row's place as in "line 3". Its `row` counts only the rows that were scored. */
function placeInFile({ row, place }) {
  return place?.match(/\w+ [\d,]+$/)?.[0] ?? formatNumber(row + 1);
}

function scoredRow(row, place) {
  return h(
    "tr",
    { tabindex: -1, "data-place": place },
    h("td", { "data-label": "Place", title: row.place }, placeInFile(row)),
    h("td.text", { "data-label": "Prompt" }, row.prompt),
    h("td.text", { "data-label": "Expected" }, row.answer),
    h("td.text", { "data-label": "Reply" }, markedReply({ ...row, text: row.reply })),
  );
}
