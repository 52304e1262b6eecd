// The view of each held-out row's replies before and after training, with the confusions.

import { answerFor } from "answers";
import { hasEpisode, isReport } from "api";
import { choice, input, listFoot, resetButton, segments, wantedRows } from "controls";
import { h } from "dom";
import { capitalised, count, formatNumber, formatSteps } from "format";
import { labelCards } from "labels";
import { address, addressWith } from "route";
import { errorNotice, markedReply, notice, removalText, setName } from "widgets";

const PARAMETERS = [
  "split",
  "before",
  "after",
  "threshold",
  "change",
  "expected",
  "predicted",
  "no_label",
];
const LABEL_FILTERS = ["expected", "predicted", "no_label"];
// What can have become of a row. The last two are for a row that has only one reply.
const CHANGES = {
  broke: { name: "broke", tone: "bad" },
  still_wrong: { name: "still wrong", tone: "doubtful" },
  fixed: { name: "fixed", tone: "good" },
  still_right: { name: "still right", tone: "neutral" },
  wrong: { name: "wrong", tone: "doubtful" },
  right: { name: "right", tone: "neutral" },
};

export function repliesView(route, run) {
  if (run.kind !== "language") return notice("info", "Only a language model's run has replies.");
  const query = { shown: wantedRows(route) };
  for (const name of PARAMETERS) query[name] = route[name];
  const replies = answerFor(run, "replies", query);
  const answer = replies.value;
  return [
    !isReport && toolbar(answer),
    errorNotice(replies),
    answer && (answer.rows ? comparison(answer, route, run) : nothingStoredNotice(answer)),
  ];
}

function toolbar(answer) {
  const sets = answer?.splits.map((split) => [split, setName(split)]) ?? [];
  const steps = answer?.steps ?? [];
  const placeholder = formatNumber(answer?.threshold);
  return h(
    "div.toolbar",
    choice("Set", "split", sets, answer?.split),
    choice("Before: step", "before", steps, answer?.before, { ignoresOthers: true }),
    choice("After: step", "after", steps, answer?.after, { ignoresOthers: true }),
    input("Least right reward", "threshold", { placeholder }),
    resetButton("Reset", PARAMETERS),
  );
}

function nothingStoredNotice({ splits, removed }) {
  if (!splits.length) {
    return notice("info", "The run has scored no held-out rows, so there is nothing to compare.");
  }
  return notice("info", `No reply to these rows is stored. ${removalText(removed)}`);
}

function comparison(answer, route, run) {
  const hasBefore = answer.before !== answer.after;
  const labelOptions = {
    when: `at ${formatSteps(answer.after)}`,
    earlier: answer.labels?.before,
    addressOf: isReport ? null : addressOfLabelFilter,
  };
  const rows = answer.rows.map((row, place) => comparedRow(row, place, answer, run));
  return [
    h("p", h("b", summaryText(answer)), h("span.hint", ` ${notes(answer).join(" ")}`)),
    answer.labels && labelCards(answer.labels.after, labelOptions),
    !isReport && h("div.toolbar", changeFilter(answer, route, hasBefore), labelFilter(route)),
    h(
      "div.card.flush",
      h("table.replies.listing", h("thead", tableHead(answer)), h("tbody", rows)),
      listFoot(rows.length, answer.matching, { canShowMore: !isReport }),
    ),
  ];
}

function addressOfLabelFilter(filter) {
  return addressWith({ predicted: null, no_label: null, change: null, shown: null, ...filter });
}

/** Returns the number of rows with any of these changes. */
function rowsWith(counts, ...changes) {
  return changes.reduce((sum, change) => sum + (counts[change] ?? 0), 0);
}

function summaryText({ counts, before, after }) {
  const rows = count(rowsWith(counts, ...Object.keys(CHANGES)), "row");
  const wrong = formatNumber(rowsWith(counts, "broke", "still_wrong", "wrong"));
  const text = `At ${formatSteps(after)}, ${wrong} of ${rows} got a wrong reply.`;
  if (before === after) return text;
  const fixed = formatNumber(rowsWith(counts, "fixed"));
  const broke = formatNumber(rowsWith(counts, "broke"));
  return `${text} Against ${formatSteps(before)}: ${fixed} fixed, ${broke} broke.`;
}

function notes({ threshold, steps, samples, stores_answers, removed }) {
  const sentences = [`A reply is right if its reward is at least ${formatNumber(threshold)}.`];
  if (steps.length === 1)
    sentences.push("No other step's replies are stored.", removalText(removed));
  if (samples > 1)
    sentences.push(`Each row was sampled ${samples} times, and the first counts here.`);
  if (!stores_answers) {
    sentences.push(
      "The expected answers were not stored: the run is from before Treadle kept them.",
    );
  }
  return sentences;
}

function changeFilter({ counts }, route, hasBefore) {
  const options = [["", `All ${rowsWith(counts, ...Object.keys(CHANGES))}`]];
  if (hasBefore) {
    for (const change of ["broke", "still_wrong", "fixed", "still_right"]) {
      options.push([change, `${capitalised(CHANGES[change].name)} ${rowsWith(counts, change)}`]);
    }
  } else {
    options.push(["wrong", `Wrong ${rowsWith(counts, "wrong")}`]);
  }
  return segments("Rows", "change", options, route.change ?? "");
}

function labelFilter({ expected, predicted, no_label }) {
  if (!expected) return null;
  let text = `Expected ${expected}`;
  if (predicted) text += `, replied ${predicted}`;
  if (no_label) text += ", replied no label";
  return resetButton(`${text} ✕`, LABEL_FILTERS);
}

function replyTitles({ before, after }) {
  if (before === after) return { after: `Reply, ${formatSteps(after)}` };
  return { before: `Before, ${formatSteps(before)}`, after: `After, ${formatSteps(after)}` };
}

function hasAnswers({ rows }) {
  return rows.some(({ answer }) => answer !== null);
}

function tableHead(answer) {
  const heading = (title) => h("th.text", { scope: "col" }, title);
  return h(
    "tr",
    h("th", { scope: "col" }, "Row"),
    heading("Prompt"),
    hasAnswers(answer) && heading("Expected"),
    Object.values(replyTitles(answer)).map(heading),
  );
}

function comparedRow(row, place, answer, run) {
  const { name, tone } = CHANGES[row.change];
  const replyCells = Object.entries(replyTitles(answer)).map(([side, title]) =>
    h("td.text", { "data-label": title }, replyCell(row[side], run)),
  );
  return h(
    "tr",
    { key: row.row, tabindex: -1, "data-place": place },
    h(
      "td",
      { "data-label": "Row" },
      formatNumber(row.row + 1),
      " ",
      h(`span.change.${tone}`, name),
    ),
    h("td.text", { "data-label": "Prompt" }, row.prompt),
    hasAnswers(answer) && h("td.text", { "data-label": "Expected" }, row.answer),
    replyCells,
  );
}

function replyCell(reply, run) {
  if (!reply) return h("span.hint", "not stored");
  const href = address({ view: "group", run: run.name, id: reply.id });
  return markedReply(reply, hasEpisode(reply.id) && href);
}
