// Small parts that several views show.

import { isReport } from "api";
import { h } from "dom";
import { count, formatInterval, formatNumber, formatSigned, formatSteps } from "format";

export function card(title, hint, ...children) {
  return h("section.card", h("header", h("h2", title), hint && h("p.hint", hint)), children);
}

/** Describes a box whose kind is "info", "warning" or "error". */
export function notice(kind, ...children) {
  return h(`div.notice.${kind}`, { role: "status" }, children);
}

export function errorNotice({ error }) {
  return error && notice("error", error);
}

export function problemNotices(messages) {
  return messages.map((message) => notice("warning", message));
}

export function rangeNotice({ first, last }, run) {
  const isEmpty = Number(first) > run.step || Number(first) > Number(last);
  return isEmpty && notice("warning", "There are no steps in that range.");
}

/** Lets a long name wrap between its parts, as in "runs/first", "play_music" and "PlayMusic". */
export function wrappable(name) {
  const parts = name.split(/(?<=[/_])|(?<=[a-z])(?=[A-Z])/);
  return parts.map((part, index) => [index > 0 && h("wbr"), part]);
}

export function tile(label, value, note) {
  return h("div.tile", h("span.label", label), h("strong", value), h("span.hint", note));
}

/** Describes a table that scrolls sideways if it is too wide, also by keyboard. */
export function table(label, headings, rows) {
  const head = h("tr", headings.map(headingCell));
  const attributes = { tabindex: 0, role: "group", "aria-label": label };
  return h("div.scrolling", attributes, h("table", h("thead", head), h("tbody", rows.map(row))));
}

function headingCell(heading) {
  return h("th", { scope: "col" }, heading);
}

function row(values) {
  const cells = values.map((value) => h("td", value));
  return h("tr", cells);
}

export function stateChip(state) {
  const text = isReport && state === "running" ? "running when saved" : state;
  return h("span.chip", h("i.dot", { "data-state": state }), text);
}

/** Returns the words for why an episode ended. Older control runs call a time limit truncated. */
export function endName(reason, kind) {
  if (kind === "control" && ["truncated", "time_limit"].includes(reason)) return "time limit";
  return reason;
}

/** Describes why an episode ended. Only an end that needs a look is coloured. */
export function endChip(reason, kind) {
  const name = endName(reason, kind);
  // Reaching the time limit can be the best that a policy can do.
  const isUsual = ["finished", "terminated", "time limit"].includes(name);
  return h(isUsual ? "span.chip" : "span.chip.odd", name);
}

export function valueChip(name, value) {
  let text = JSON.stringify(value);
  if (typeof value === "number") text = formatNumber(value);
  if (typeof value === "string") text = value;
  return h("span.chip", name, " ", h("b", text));
}

/** Describes a chip for each part of an episode's reward, and each value that its task logged. */
export function loggedChips({ logged, parts }) {
  return Object.entries({ ...logged, ...parts }).map(([name, value]) => valueChip(name, value));
}

/** Describes a reply with a mark for right or wrong. Its reward may link to `href`. */
export function markedReply({ text, reward, end_reason, is_right }, href) {
  const score = reward === null ? "no reward" : `reward ${formatNumber(reward)}`;
  const note = end_reason === "finished" ? score : `${score}, ${end_reason}`;
  const mark = is_right ? h("span.good", "✓ ") : h("span.bad", "✗ ");
  return h("div", mark, text, h("p.hint", href ? h("a", { href }, note) : note));
}

/** Describes a number with its sign, in green if it is above 0 and in red if it is below. */
export function signedNumber(value) {
  const text = formatSigned(value);
  if (value > 0) return h("span.good", text);
  if (value < 0) return h("span.bad", text);
  return h("span.hint", text);
}

export function meanWithInterval({ mean, interval }, format = formatNumber) {
  const range = interval && h("span.hint", ` (${formatInterval(interval, format)})`);
  return [h("b", format(mean)), range];
}

/** Describes something to do, with its command if it has one. */
export function advice({ text, command }) {
  // Commands within the text stand between backticks.
  const parts = text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
  return h("div.advice", h("span", parts), command && h("code.command", command));
}

export function rowName({ split, row }) {
  return `${setName(split)} ${formatNumber(row + 1)}`;
}

export function setName(split) {
  return split === "validation_rows" ? "validation" : split;
}

/** Returns what a run calls its score. */
export function scoreName(kind) {
  return kind === "control" ? "return" : "reward";
}

/** Returns a clause that names an evaluation's rewards. A control run's parts are its teams. */
export function scoredBy({ rewards }, { kind }) {
  if (kind !== "language" || !rewards.length) return "";
  return `, scored by ${rewards.join(", ")}`;
}

/** Returns a sentence on the episodes that a run has removed, or nothing if there are none. */
export function removalText(removed) {
  if (!removed) return "";
  const episodes = count(removed.episodes, "episode");
  const step = formatSteps(removed.up_to);
  return `The run has removed ${episodes}, up to ${step}, as keep_episodes says.`;
}

/** Returns a text's parts with each hit of a phrase marked. */
export function withHitsMarked(text, phrase) {
  if (!phrase?.trim()) return text;
  // The pattern's group makes `split` return the hits too, at the odd places.
  const parts = text.split(phrasePattern(phrase));
  return parts.map((part, index) => (index % 2 ? h("mark", part) : part));
}

/** Returns a pattern for a phrase. As in the server's search, case and spacing do not count. */
export function phrasePattern(phrase) {
  const words = phrase.trim().split(/\s+/).map(escapeForPattern);
  return new RegExp(`(${words.join("\\s+")})`, "i");
}

function escapeForPattern(word) {
  return word.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
}
