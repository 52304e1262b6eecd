// The figures of a classifier: each class's precision and recall, and the confusions.

import { h } from "dom";
import { count, formatNumber, formatShare } from "format";
import { card, table } from "widgets";

const MAX_CONFUSIONS = 12;
const CLASSES_HINT =
  "Recall is the share of a class's rows that are right. " +
  "Precision is the share of the replies naming it that are right.";

/**
 * Describes the two cards of a label report, whose replies are those of `when`.
 *
 * An `earlier` report adds its recall. `addressOf(filter)` may give links to the rows.
 */
export function labelCards(report, { when, earlier, addressOf }) {
  function linked(text, filter) {
    return addressOf ? h("a", { href: addressOf(filter) }, text) : text;
  }
  return h(
    "div.pair",
    classesCard(report, when, earlier, linked),
    confusionsCard(report, when, linked),
  );
}

function classesCard({ classes, macro_f1 }, when, earlier, linked) {
  const headings = ["Class", "Rows", "Precision", "Recall", "F1"];
  if (earlier) headings.push("Recall before");
  const rows = classes.map(({ label, rows, precision, recall, f1 }) => {
    const cells = [linked(label, { expected: label }), formatNumber(rows)];
    cells.push(formatShare(precision), formatShare(recall), formatShare(f1));
    const before = earlier?.classes.find((figures) => figures.label === label);
    if (earlier) cells.push(h("span.hint", formatShare(before?.recall)));
    return cells;
  });
  return card(
    `Classes ${when}`,
    `Macro F1 ${formatShare(macro_f1)}`,
    table("Classes", headings, rows),
    h("p.hint", CLASSES_HINT),
  );
}

function confusionsCard({ confusions }, when, linked) {
  const title = `Confusions ${when}`;
  if (!confusions.length) return card(title, null, h("p.empty", "There are none."));
  const rows = confusions.slice(0, MAX_CONFUSIONS).map(({ expected, predicted, rows }) => {
    const filter = predicted === null ? { expected, no_label: true } : { expected, predicted };
    return [expected, predicted ?? h("span.hint", "no label"), linked(count(rows, "row"), filter)];
  });
  const rarer = confusions.length - MAX_CONFUSIONS;
  return card(
    title,
    "The commonest first",
    table("Confusions", ["Expected", "Replied", "How often"], rows),
    h("p.hint", rarer > 0 && `${count(rarer, "rarer confusion")} not shown.`),
  );
}
