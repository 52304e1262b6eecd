// What `treadle eval` adds to a score on request: a comparison, and a breakdown by a column.

import { h } from "dom";
import { count, formatNumber, formatSigned } from "format";
import { card, meanWithInterval, table } from "widgets";

const MAX_VALUES = 50;
const CHANGE_HEADINGS = ["Prompt", "Expected", "The other model", "This model"];

/** Describes the gain over another model on the same rows, and some rows that changed most. */
export function comparisonParts({ comparison, reward, intervals, rows }) {
  const { against, before, gain, fixed_rows, broken_rows } = comparison;
  const after = { mean: reward, interval: intervals?.reward };
  const flattery = "These are training rows of the other model, which flatters it.";
  const scores = [
    [against, meanWithInterval(before)],
    ["This model", meanWithInterval(after)],
    ["Gain", meanWithInterval(gain, formatSigned)],
  ];
  const fixed = count(fixed_rows, "row");
  const changes = `${fixed} scored higher, and ${formatNumber(broken_rows)} lower.`;
  return [
    card(
      "Against another model",
      `On the same ${count(rows, "row")}, with 95% intervals`,
      table("Against another model", ["Model", "Reward"], scores),
      h("p.hint", changes, " ", comparison.before_had_training_rows && flattery),
    ),
    changeCard("Broke", comparison.broken, broken_rows),
    changeCard("Fixed", comparison.fixed, fixed_rows),
  ];
}

function changeCard(title, changes, total) {
  if (!changes.length) return null;
  const headings = CHANGE_HEADINGS.map((heading) => h("th.text", { scope: "col" }, heading));
  const hint = `${changes.length} of ${count(total, "row")}`;
  return h(
    "section.card.flush",
    h("header", h("h2", title), h("p.hint", hint)),
    h("table.listing", h("thead", h("tr", headings)), h("tbody", changes.map(changeRow))),
  );
}

function changeRow({ prompt, answer, reply, reward, reply_before, reward_before }) {
  const texts = [
    prompt,
    answer,
    scoredText(reply_before, reward_before),
    scoredText(reply, reward),
  ];
  const cells = texts.map((text, index) =>
    h("td.text", { "data-label": CHANGE_HEADINGS[index] }, text),
  );
  return h("tr", cells);
}

function scoredText(text, reward) {
  return [text, h("p.hint", `reward ${formatNumber(reward)}`)];
}

/** Describes a card for each column, with the score for each of its values. */
export function breakdownCards(partsByColumn) {
  const cards = Object.entries(partsByColumn).map(([column, parts]) =>
    breakdownCard(column, parts),
  );
  return h("div.pair", cards);
}

function breakdownCard(column, parts) {
  const headings = ["Value", "Rows", "Reward"];
  if (parts.some(({ gain }) => gain)) headings.push("Gain");
  const tableRows = parts.slice(0, MAX_VALUES).map(({ value, rows, reward, interval, gain }) => {
    const name = value || h("span.hint", "empty");
    const cells = [name, formatNumber(rows), meanWithInterval({ mean: reward, interval })];
    if (gain) cells.push(meanWithInterval(gain, formatSigned));
    return cells;
  });
  const rarer = parts.length - MAX_VALUES;
  const title = `By ${column}`;
  return card(
    title,
    "With 95% intervals",
    table(title, headings, tableRows),
    h("p.hint", rarer > 0 && `${count(rarer, "rarer value")} not shown.`),
  );
}
