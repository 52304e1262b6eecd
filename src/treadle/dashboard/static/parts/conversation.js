// Shows an episode's messages, with their tool calls and images, and its tree of sub-agents.
//
// The `options` here are the run's name, the `shading` of tokens, the `phrase` that was searched
// for, the group's `step`, and the number of `sharedMessages`, which are shown only once.

import { fileUrl } from "api";
import { h } from "dom";
import { formatNumber } from "format";
import { shadedReply } from "tokens";
import { signedNumber, withHitsMarked } from "widgets";

// This character stands in a message's text where an image belongs.
const IMAGE_MARK = "\ufffc";

/** Returns the messages that all of a group's episodes begin with, if each is one conversation. */
export function sharedOpening(episodes) {
  if (!episodes.every(({ threads }) => threads.length === 1)) return [];
  const [first, ...others] = episodes.map(({ threads }) => threads[0].messages);
  for (const [index, message] of first.entries()) {
    const json = JSON.stringify(message);
    const differs = others.some((messages) => JSON.stringify(messages[index]) !== json);
    if (message.call || differs) return first.slice(0, index);
  }
  return [];
}

/** Returns an episode's conversations, with each sub-agent's inside that of its caller. */
export function conversationTree(episode, options) {
  // A step trains on its episodes before its update, and evaluates after it.
  const learnerVersion = episode.split === "train" ? options.step - 1 : options.step;

  function childrenOf(parent) {
    const elements = [];
    for (const [index, thread] of episode.threads.entries()) {
      if (thread.parent !== parent) continue;
      const messages = thread.messages.slice(options.sharedMessages);
      const list = messageList(messages, { ...options, learnerVersion });
      if (!thread.role && episode.threads.length === 1) {
        elements.push(list);
      } else {
        const summary = threadSummary(thread, episode.by_role[thread.role]);
        elements.push(h("details.thread", { open: true }, summary, list, childrenOf(index)));
      }
    }
    return elements;
  }
  return childrenOf(null);
}

function threadSummary({ role, policy }, score) {
  const parts = [h("b", role || "episode")];
  if (policy && policy !== role) parts.push(` played by ${policy}`);
  if (score) parts.push(h("span.hint", ` reward ${formatNumber(score.reward)}`));
  if (typeof score?.advantage === "number") {
    parts.push(h("span.hint", ", advantage "), signedNumber(score.advantage));
  }
  return h("summary", parts);
}

export function messageList(messages, options) {
  const elements = messages.map((message) => messageElement(message, options));
  return h("div.messages", elements);
}

function messageElement(message, options) {
  const label = [message.role];
  if (typeof message.call?.reward === "number") {
    label.push(`, reward ${formatNumber(message.call.reward)}`);
  }
  if (message.call?.end_reason === "truncated") {
    label.push(" ", h("span.chip.odd", "cut off at max_tokens"));
  }
  const body = messageBody(message, options);
  return h("div.message", { "data-role": message.role }, h("span.label", label), body);
}

function messageBody({ content, images = [], tool_calls = [], call }, options) {
  const hasTokens = call?.pieces.length > 0;
  if (hasTokens && options.shading !== "text") return shadedReply(call, options);
  const text = h("div.content", textWithImages(content, images, options));
  return [text, tool_calls.map((toolCall) => toolCallElement(toolCall, options))];
}

function toolCallElement(toolCall, { phrase }) {
  // The JSON is spaced as models write it, so that a search for what is shown finds it.
  const indented = JSON.stringify(toolCall.function.arguments ?? {}, null, 1);
  const oneLine = indented.replace(/,\n */g, ", ").replace(/\n */g, "");
  return h("pre.tool-call", withHitsMarked(`${toolCall.function.name}(${oneLine})`, phrase));
}

/** Puts each image at its mark in the text. Images that have no mark come first. */
function textWithImages(content, images, { run, phrase }) {
  const texts = content.split(IMAGE_MARK);
  const marks = texts.length - 1;
  const unmarked = Math.max(0, images.length - marks);
  const parts = images.slice(0, unmarked).map((name) => imageElement(name, run));
  for (const [index, text] of texts.entries()) {
    parts.push(withHitsMarked(text, phrase));
    const name = images[unmarked + index];
    if (name) parts.push(imageElement(name, run));
  }
  return parts;
}

/** Shows only an image that the run folder holds. An address is never fetched. */
function imageElement(name, run) {
  if (!name.startsWith("sha256:")) return `[${name}]`;
  return h("img", { src: fileUrl(run, name), alt: "An image in the message" });
}
