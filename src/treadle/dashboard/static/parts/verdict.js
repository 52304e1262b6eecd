// The card that answers whether a run has made its model better, and what to do next.

import { isReport } from "api";
import { h } from "dom";
import {
  capitalised,
  count,
  formatInterval,
  formatNumber,
  formatSigned,
  formatSteps,
} from "format";
import { address } from "route";
import { advice, meanWithInterval, scoreName, scoredBy, wrappable } from "widgets";

const ANSWER_CHARACTERS = 30;
const ROW_NOUNS = { test: "held-out row", training: "training row", validation: "validation row" };

/** Returns the class that colours a verdict of some kind. */
export function verdictTone(kind) {
  if (kind === "improved") return "good";
  if (kind === "worse" || kind === "collapsed" || kind === "over_limit") return "bad";
  if (kind === "unknown" || kind === "already_solved") return "neutral";
  return "doubtful";
}

/** Returns what was scored, as in "100 held-out rows". */
export function scoredOn({ scored_on, rows }, kind) {
  const noun = kind === "control" ? "held-out episode" : ROW_NOUNS[scored_on];
  return rows ? count(rows, noun) : `${noun}s`;
}

export function verdictCard(outcome, run) {
  const { kind, heading, message, scores, notes, next_steps } = outcome;
  const summary = h(
    "div.stack.tight",
    h(`h2.${verdictTone(kind)}`, heading),
    h("p", message),
    h("p.hint", notes.join(" ")),
    scores && h("p", errorsLink(scores, run)),
    outcome.evaluation && laterEvaluation(outcome.evaluation, run),
  );
  const nextSteps = next_steps.map((step) => h("li", advice(step)));
  return h(
    "section.card.verdict",
    { "aria-label": "Verdict" },
    summary,
    scores && scoreTable(outcome, run),
    nextSteps.length > 0 && h("div.next", h("h3", "What to do next"), h("ul", nextSteps)),
  );
}

/** Describes the newest score that `treadle eval` has given the model that was kept. */
function laterEvaluation(evaluation, run) {
  const href = address({ view: "evaluations", run: run.name, name: evaluation.name });
  const link = h("a", { href }, `On ${evaluation.scored_on}`);
  const step = formatSteps(evaluation.step);
  const subject = `, treadle eval gave ${step} a ${scoreName(run.kind)} of `;
  return h("p", link, subject, meanWithInterval(evaluation), scoredBy(evaluation, run), ".");
}

function errorsLink(scores, run) {
  if (run.kind === "language") {
    const href = address({ view: "replies", run: run.name });
    return h("a", { href }, "See which rows are wrong →");
  }
  // A report has only a sample of episodes, which cannot be filtered.
  if (isReport) return null;
  const { step } = scores.after ?? scores.before;
  const filters = { split: "eval", first: step, last: step, order: "worst" };
  const href = address({ view: "episodes", run: run.name, ...filters });
  return h("a", { href }, `See the worst episodes of ${formatSteps(step)} →`);
}

function scoreTable({ scores, baseline }, run) {
  const { before, after, gain } = scores;
  const figures = [{ ...before, label: `Before, ${formatSteps(before.step)}`, tone: "before" }];
  if (after) figures.push({ ...after, label: `After, ${formatSteps(after.step)}`, tone: "after" });
  if (baseline) figures.push({ ...baseline, label: baselineLabel(baseline), tone: "before" });

  const scale = scaleOf(figures);
  const rows = figures.map((figure) => scoreRow(figure, formatNumber, intervalBar(figure, scale)));
  // The gain stands right below the two scores that it is made of.
  if (gain) rows.splice(2, 0, scoreRow({ ...gain, label: "Gain" }, formatSigned, null));

  let caption = `${capitalised(scoreName(run.kind))} on ${scoredOn(scores, run.kind)}`;
  if (figures.some(({ interval }) => interval)) caption += ", with 95% intervals";
  return h("table.scores", h("caption.label", caption), h("tbody", rows));
}

function baselineLabel({ answers }) {
  if (answers.length > 1 || answers[0].length > ANSWER_CHARACTERS) {
    return "Always the commonest answer";
  }
  return `Always “${answers[0]}”`;
}

function scoreRow({ label, mean, interval }, format, bar) {
  const range = h("span.hint", formatInterval(interval, format));
  return h(
    "tr",
    h("th", { scope: "row" }, wrappable(label)),
    h("td.figure", h("strong", format(mean)), " ", range),
    h("td.track", bar),
  );
}

/** Returns a function from a score to its place on the bars, in percent. */
function scaleOf(figures) {
  const values = figures.flatMap(({ mean, interval }) => [mean, ...(interval ?? [])]);
  let low = Math.min(0, ...values);
  let high = Math.max(...values);
  // Scores that look like shares get the whole range of a share.
  if (low === 0 && high <= 1) high = 1;
  if (low === high) low -= 1;
  return (value) => (100 * (value - low)) / (high - low);
}

function intervalBar({ mean, interval, tone }, scale) {
  const [low, high] = interval ?? [mean, mean];
  const reach = `left: ${scale(low)}%; width: ${scale(high) - scale(low)}%`;
  return h(
    `div.interval.${tone}`,
    { "aria-hidden": "true" },
    h("i.reach", { style: reach }),
    h("i.mean", { style: `left: ${scale(mean)}%` }),
  );
}
