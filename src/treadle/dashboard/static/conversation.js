// Messages, tool calls, images, the tree of sub-agents, and tokens.

import { fileLink } from "api";
import { colour, key, style } from "charts";
import { h } from "dom";
import { advantage } from "episodes";
import { figure } from "format";

const IMAGE_MARK = "\ufffc";
const FULL_SHADE = 5; // nats
const MOST_TOKENS = 4000; // of a reply, before the rest waits for a click

const tint = (shade, share) => `color-mix(in srgb, ${shade} ${Math.round(share * 100)}%, transparent)`;
const legend = (...items) => h("ul.legend", items.map(([shade, name]) => key(shade, name)));
const surprise = (logprob) => tint("var(--series-1)", 0.75 * Math.sqrt(Math.min(1, -logprob / FULL_SHADE) || 0));
const lagShade = (lag) => tint(colour([0, 1, 3, 4][Math.min(3, Math.max(0, lag))]), 0.35);
const USES = { trained: "good", "no loss": "faint", "forced by a constraint": "series-1", "frozen policy": "series-3" };

export const SHADINGS = {
  text: { name: "Text", legend: () => null },
  logprob: {
    name: "Log-probability",
    shade: ({ logprob }) => surprise(logprob),
    legend: () => legend(...[0.9, 0.5, 0.1, 0.01].map((own) => [surprise(Math.log(own)), `${own * 100}% likely`])),
  },
  version: {
    name: "Version",
    shade: ({ lag }) => lagShade(lag),
    legend: () => legend(...["fresh", "1 step old", "2 steps old", "older"].map((name, lag) => [lagShade(lag), name])),
  },
  trained: {
    name: "Trained",
    shade: ({ use }) => tint(style(USES[use]), 0.35),
    legend: () => legend(...Object.entries(USES).map(([name, shade]) => [tint(style(shade), 0.35), name])),
  },
};

/** The messages that all of a group's episodes begin with, if each is one conversation. */
export function sharedOpening(episodes) {
  if (!episodes.every(({ threads }) => threads.length === 1)) return [];
  const [first, ...others] = episodes.map(({ threads }) => threads[0].messages);
  const differs = (own, place) => own.call || others.some((other) => JSON.stringify(other[place]) !== JSON.stringify(own));
  return first.slice(0, Math.max(0, first.findIndex(differs)));
}

export function conversation({ threads, by_role, split }, context) {
  const version = context.step - (split === "train" ? 1 : 0); // that the learner had
  const branch = (parent) =>
    threads.map(({ role, policy, messages, ...own }, place) => {
      if (own.parent !== parent) return null;
      const list = messageList(messages.slice(context.skipped), { ...context, version });
      if (!role && threads.length === 1) return list;
      const credit = by_role[role];
      const summary = h(
        "summary",
        h("b", role || "episode"),
        policy && policy !== role && ` played by ${policy}`,
        credit && h("span.hint", ` reward ${figure(credit.reward)}`),
        typeof credit?.advantage === "number" && [h("span.hint", ", advantage "), advantage(credit.advantage)],
      );
      return h("details.thread", { open: true }, summary, list, branch(place));
    });
  return branch(null);
}

export const messageList = (messages, context) => h("div.messages", messages.map((own) => message(own, context)));

function message({ role, content, images = [], tool_calls = [], call }, context) {
  const showsTokens = context.shading !== "text" && call?.pieces.length > 0;
  // As models write it, so that a search for it finds it.
  const spaced = (value) => JSON.stringify(value ?? {}, null, 1).replace(/,\n */g, ", ").replace(/\n */g, "");
  const toolCall = ({ function: own }) => h("pre.tool-call", h("b", own.name), `(${spaced(own.arguments)})`);
  return h(
    "div.message",
    { "data-role": role },
    h("span.label", role, typeof call?.reward === "number" && `, reward ${figure(call.reward)}`),
    showsTokens ? tokens(call, context) : [h("div.content", withImages(content, images, context.run)), tool_calls.map(toolCall)],
  );
}

/** Only what the run folder holds is shown. An address is never fetched. */
function withImages(content, images, run) {
  const picture = (name) =>
    name.startsWith("sha256:") ? h("img", { src: fileLink(run, name), alt: "An image in the message" }) : `[${name}]`;
  const texts = content.split(IMAGE_MARK);
  const unmarked = Math.max(0, images.length - texts.length + 1);
  const marked = images.slice(unmarked);
  return [images.slice(0, unmarked).map(picture), texts.map((text, place) => [text, marked[place] && picture(marked[place])])];
}

function tokens(call, { shading, version: newest }) {
  const [forced, spans] = [new Set(call.forced), []];
  let logprob = 0; // of all the tokens that make up a character
  call.pieces.forEach((piece, place) => {
    logprob += call.logprobs[place] ?? 0;
    if (!piece) return;
    const version = call.versions.findLast(([first]) => first <= place)?.[1] ?? newest;
    const use = call.is_frozen ? "frozen policy" : forced.has(place) ? "forced by a constraint" : call.trained ? "trained" : "no loss";
    const shade = SHADINGS[shading].shade({ logprob, lag: newest - version, use });
    const title = call.logprobs.length ? `log-probability ${logprob.toFixed(3)}, version ${version}, ${use}` : `given, not sampled, ${use}`;
    spans.push([{ title, style: `background: ${shade}` }, piece.replaceAll("\n", "↵\n")]);
    logprob = 0;
  });
  const build = (some) => some.map((own) => h("span.token", ...own));
  const onclick = ({ target }) => target.replaceWith(h("span", build(spans.slice(MOST_TOKENS))));
  const rest = spans.length > MOST_TOKENS && h("button.inline", { onclick }, "Show the rest");
  return h("div.content.tokens", build(spans.slice(0, MOST_TOKENS)), rest);
}
