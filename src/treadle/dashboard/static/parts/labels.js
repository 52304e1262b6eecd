// The figures of a classifier: each class's precision and recall, and the confusions.

import { toggle } from "controls";
import { h } from "dom";
import { count, formatNumber, formatShare } from "format";
import { focusWhenLoaded } from "place";
import { currentRoute } from "route";
import { card, table, wrappable } from "widgets";

// Of more classes than these, only the worst are shown until the user asks for all.
const MAX_CLASSES = 10;
const MAX_CONFUSIONS = 10;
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
    // The rows are further down the page, perhaps out of sight.
    const onclick = () => focusWhenLoaded('[data-place="0"]');
    return addressOf ? h("a", { href: addressOf(filter), onclick }, text) : text;
  }
  return h(
    "div.pair.labels",
    classesCard(report, when, earlier, linked),
    confusionsCard(report, when, linked),
  );
}

function classesCard({ classes, macro_f1 }, when, earlier, linked) {
  const headings = ["Class", "Rows", "Precision", "Recall", "F1"];
  if (earlier) headings.push("Recall before");
  const isLong = classes.length > MAX_CLASSES;
  const rows = (isLong ? worstClasses(classes) : classes).map(
    ({ label, rows, precision, recall, f1 }) => {
      const cells = [linked(className(label), { expected: label }), formatNumber(rows)];
      cells.push(formatShare(precision), formatShare(recall), formatShare(f1));
      const before = earlier?.classes.find((figures) => figures.label === label);
      if (earlier) cells.push(h("span.hint", formatShare(before?.recall)));
      return cells;
    },
  );
  return card(
    `Classes ${when}`,
    `Macro F1 ${formatShare(macro_f1)}`,
    table("Classes", headings, rows),
    isLong && toggle(`All ${classes.length} classes, not only the worst`, "all_classes"),
    h("p.hint", CLASSES_HINT),
  );
}

function className(label) {
  return h("span.class-name", wrappable(label));
}

function worstClasses(classes) {
  const worstFirst = classes.toSorted((a, b) => a.f1 - b.f1 || b.rows - a.rows);
  return currentRoute().all_classes === "true" ? worstFirst : worstFirst.slice(0, MAX_CLASSES);
}

function confusionsCard({ confusions }, when, linked) {
  const title = `Confusions ${when}`;
  if (!confusions.length) return card(title, null, h("p.empty", "There are none."));
  const rows = confusions.slice(0, MAX_CONFUSIONS).map(({ expected, predicted, rows }) => {
    const filter = predicted === null ? { expected, no_label: true } : { expected, predicted };
    const replied = predicted === null ? h("span.hint", "no label") : className(predicted);
    return [className(expected), replied, linked(count(rows, "row"), filter)];
  });
  const rarer = confusions.length - MAX_CONFUSIONS;
  return card(
    title,
    "The commonest first",
    table("Confusions", ["Expected", "Replied", "How often"], rows),
    h("p.hint", rarer > 0 && `${count(rarer, "rarer confusion")} not shown.`),
  );
}
