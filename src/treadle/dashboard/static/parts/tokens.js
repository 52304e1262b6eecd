// Shows a reply token by token, shaded by its log-probability, its version or its use in training.

import { legendItem } from "charts";
import { h } from "dom";
import { amend, currentRoute } from "route";
import { cssVariable, seriesColour } from "theme";

// A token whose log-probability is this many nats below zero has the darkest shade.
const DARKEST_NATS = 5;
// The rest of a longer reply waits for a click.
const MAX_TOKENS = 4000;
const STALENESS_NAMES = ["fresh", "1 step old", "2 steps old", "older"];
const STALENESS_SERIES = [0, 1, 3, 4];
const USE_COLOURS = {
  trained: "good",
  "no loss": "faint",
  "forced by a constraint": "series-1",
  "frozen policy": "series-3",
};

function tint(colour, opacity) {
  return `color-mix(in srgb, ${colour} ${Math.round(opacity * 100)}%, transparent)`;
}

function logprobColour(logprob) {
  const darkness = Math.min(1, -logprob / DARKEST_NATS) || 0;
  return tint("var(--series-1)", 0.75 * Math.sqrt(darkness));
}

function stalenessColour(staleness) {
  const index = Math.min(STALENESS_SERIES.length - 1, Math.max(0, staleness));
  return tint(seriesColour(STALENESS_SERIES[index]), 0.35);
}

function useColour(use) {
  return tint(cssVariable(USE_COLOURS[use]), 0.35);
}

function logprobLegendItem(probability) {
  return legendItem(logprobColour(Math.log(probability)), `${probability * 100}% likely`);
}

/** The ways to show a reply. All but plain text give each token a colour, and have a legend. */
export const SHADINGS = {
  text: { name: "Text" },
  logprob: {
    name: "Log-probability",
    colour: (token) => logprobColour(token.logprob),
    legend: () => [0.9, 0.5, 0.1, 0.01].map(logprobLegendItem),
  },
  version: {
    name: "Version",
    colour: (token) => stalenessColour(token.staleness),
    legend: () => STALENESS_NAMES.map((name, steps) => legendItem(stalenessColour(steps), name)),
  },
  trained: {
    name: "Trained",
    colour: (token) => useColour(token.use),
    legend: () => Object.keys(USE_COLOURS).map((use) => legendItem(useColour(use), use)),
  },
};

export function shadingLegend(shading) {
  if (shading === "text") return null;
  return h("ul.legend", SHADINGS[shading].legend());
}

/** Returns a model call's reply as shaded tokens. */
export function shadedReply(call, { shading, learnerVersion }) {
  const tokens = describeTokens(call, learnerVersion);
  const isCut = tokens.length > MAX_TOKENS && !currentRoute().whole;
  const shown = isCut ? tokens.slice(0, MAX_TOKENS) : tokens;
  const showRest = () => amend({ whole: true });
  return h(
    "div.content.tokens",
    shown.map((token) => tokenElement(token, shading)),
    isCut && h("button.inline", { onclick: showRest }, "Show the rest"),
  );
}

function describeTokens(call, learnerVersion) {
  const forced = new Set(call.forced);
  const tokens = [];
  // A character can take several tokens. All but its last have no text, and are added to that one.
  let logprob = 0;
  for (const [index, text] of call.pieces.entries()) {
    logprob += call.logprobs[index] ?? 0;
    if (!text) continue;
    const version = versionAt(call, index) ?? learnerVersion;
    tokens.push({
      text,
      logprob,
      version,
      staleness: learnerVersion - version,
      use: useInTraining(call, forced.has(index)),
      isSampled: call.logprobs.length > 0,
    });
    logprob = 0;
  }
  return tokens;
}

/** Returns the version of the weights that sampled a token. They can change within a reply. */
function versionAt(call, index) {
  for (const [firstIndex, version] of call.versions.toReversed()) {
    if (firstIndex <= index) return version;
  }
  return null;
}

function useInTraining(call, isForced) {
  if (call.is_frozen) return "frozen policy";
  if (isForced) return "forced by a constraint";
  if (call.trained) return "trained";
  return "no loss";
}

function tokenElement(token, shading) {
  let origin = "given, not sampled";
  if (token.isSampled) {
    origin = `log-probability ${token.logprob.toFixed(3)}, version ${token.version}`;
  }
  const attributes = {
    title: `${origin}, ${token.use}`,
    style: `background: ${SHADINGS[shading].colour(token)}`,
  };
  return h("span.token", attributes, token.text.replaceAll("\n", "↵\n"));
}
