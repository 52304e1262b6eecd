// A run's warnings. Those that still apply come first, and the others are folded away.

import { fold } from "controls";
import { h } from "dom";
import { capitalised, count, formatSteps } from "format";
import { advice, notice } from "widgets";

// Warnings beyond these are folded away.
const OPEN_WARNINGS = 3;

export function warningList(warnings) {
  const current = warnings.filter(({ ended_at }) => ended_at === null);
  const ended = warnings.filter(({ ended_at }) => ended_at !== null);
  const earlier = current.slice(OPEN_WARNINGS);
  const endedTitle = `${count(ended.length, "warning")} that stopped applying`;
  return [
    current.slice(0, OPEN_WARNINGS).map(warningNotice),
    foldedWarnings(count(earlier.length, "earlier warning"), "warnings", earlier),
    foldedWarnings(endedTitle, "ended", ended),
  ];
}

function foldedWarnings(title, name, warnings) {
  if (!warnings.length) return null;
  return fold(title, name, () => h("div.stack", warnings.map(warningNotice)));
}

function warningNotice(warning) {
  const { message, step, times, ended_at } = warning;
  let when = step ? capitalised(formatSteps(step)) : "At the start";
  if (times > 1) when += `, ${times} times in all`;
  const hasEnded = ended_at !== null;
  const [firstLine, ...otherLines] = message.split("\n");
  const details = h("details", h("summary", "Details"), h("pre", otherLines.join("\n")));
  const text = h(
    "div.stack.tight",
    hasEnded && h("b", `This has not applied since ${formatSteps(ended_at)}.`),
    h("span", firstLine),
    otherLines.length > 0 && details,
    warning.advice && advice(warning.advice),
  );
  return h("div", { key: message }, notice(hasEnded ? "info" : "warning", h("b", when), text));
}
