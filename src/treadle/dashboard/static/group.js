// A group's episodes side by side, and their row across training.

import { ask, isReport } from "api";
import { band, colour, line, plot, stepAxis, style } from "charts";
import { SHADINGS, conversation, messageList, sharedOpening } from "conversation";
import { card, fill, h } from "dom";
import { advantage, ending, rowName } from "episodes";
import { count, figure } from "format";
import { address, changed, go } from "route";

export function group(route, run) {
  const element = h("div.stack");
  return {
    element,
    async update() {
      if (element.children.length) return; // a group never changes
      const found = await ask("group", { run: run.name, id: route.id });
      const shading = Object.hasOwn(SHADINGS, route.shade) ? route.shade : "text";
      const [shared, hasText] = [sharedOpening(found.episodes), found.episodes.some(({ threads }) => threads.length)];
      const context = { run: run.name, shading, step: found.step, skipped: shared.length };
      const ranked = found.episodes.toSorted((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0);
      fill(
        element,
        h(
          "div.toolbar",
          h("a.button", { href: changed({ view: "episodes", id: null }) }, "← Episodes"),
          h("h2.grow", `Step ${figure(found.step)}, ${run.kind === "control" ? found.split : rowName(found)}: ${count(ranked.length, "episode")}`),
          found.history.length === 1 && h("span.hint", "This row has come up only once."),
        ),
        h(
          "div.pair",
          shared.length > 0 && card("Prompt", null, messageList(shared, context)),
          found.history.length > 1 && history(found, run),
        ),
        hasText && h("div.toolbar", shadingChoice(shading), SHADINGS[shading].legend(context)),
        h("div.members", ranked.map((episode) => member(episode, context, episode.id === Number(route.id)))),
      );
    },
  };
}

function shadingChoice(chosen) {
  const links = Object.entries(SHADINGS).map(([shade, { name }]) =>
    h("a", { id: `shade-${shade}`, href: changed({ shade }), "aria-current": shade === chosen && "true" }, name),
  );
  return h("nav.segments", { "aria-label": "Shading" }, links);
}

function history({ history: visits, step, split, row }, run) {
  const scored = visits.filter(({ reward }) => reward !== null);
  const [x, y, low, high] = ["step", "reward", "least", "most"].map((name) => scored.map((visit) => visit[name]));
  const click = ({ points }) => isReport || go({ id: scored[points[0].pointIndex].id });
  const here = { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1 };
  const chart = plot("This row's reward by step", { click }).draw(
    [...band({ x, low, high }, colour(0)), line({ x, y, name: "mean reward" }, colour(0))],
    { xaxis: stepAxis(x), shapes: [{ ...here, line: { color: style("faint"), width: 1, dash: "dot" } }] },
  );
  const place = visits.findIndex((visit) => visit.step === step);
  const visit = (id, own, text) => own && h("a.button", { id, href: changed({ id: own.id }) }, text(figure(own.step)));
  const buttons = [
    visit("earlier", visits[place - 1], (step) => `← Step ${step}`),
    visit("later", visits[place + 1], (step) => `Step ${step} →`),
    h("a.button", { href: address({ view: "episodes", run: run.name, split, row }) }, "All its episodes"),
  ];
  const hint = "Its mean reward and range, each time it came up.";
  return card("This row across training", hint, [chart, !isReport && h("div.toolbar", buttons)]);
}

function member(episode, context, isChosen) {
  const chip = (name, value) => h("span.chip", name, " ", h("b", typeof value === "number" ? figure(value) : value));
  const logged = Object.entries({ ...episode.logged, ...episode.parts });
  return h(
    `article.card.member${isChosen ? ".chosen" : ""}`,
    h(
      "header",
      h("span", h("span.label", "Reward "), h("strong", figure(episode.reward))),
      episode.advantage !== null && h("span", h("span.label", "Advantage "), h("strong", advantage(episode.advantage))),
      ending(episode.end_reason),
    ),
    h(
      "div.chips",
      chip("length", episode.length),
      episode.task && chip("task", episode.task),
      episode.origin && episode.origin !== "sampled" && h("span.chip.odd", episode.origin),
      episode.hinted && h("span.chip.odd", "hinted"),
      logged.map(([name, value]) => chip(name, typeof value === "object" ? JSON.stringify(value) : value === false ? "false" : value)),
    ),
    episode.error && h("pre.notice.error", episode.error),
    conversation(episode, context),
  );
}
