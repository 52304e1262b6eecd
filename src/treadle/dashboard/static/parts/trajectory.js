// A control episode: its return, its clip, and its observations and actions over time.

import { fileUrl } from "api";
import { ZOOM_TO_RANGE, lineTrace, zoomedAxis } from "charts";
import { clipPlayer } from "clips";
import { resetButton } from "controls";
import { h } from "dom";
import { count, formatNumber, formatSteps } from "format";
import { plot } from "plot";
import { addressWith } from "route";
import { seriesColour } from "theme";
import { card, endChip, loggedChips, notice, table, tile } from "widgets";

const PLACE = "environment step %{x:,.0f}";

export function controlEpisode(episode, group, run) {
  const tiles = [
    tile("Return", formatNumber(episode.reward), "the sum of its rewards"),
    tile("Length", formatNumber(episode.length), "environment steps"),
    tile("End", endChip(episode.end_reason, "control"), endNote(episode.end_reason)),
  ];
  const attributes = { tabindex: -1, "data-arrival": true, "aria-label": "This episode" };
  return [
    h("div.pair", h("section.tiles.chosen", attributes, tiles), clipCard(episode, run)),
    h("div.chips", loggedChips(episode)),
    episode.trajectory ? trajectoryCharts(episode.trajectory) : notStoredNotice(group),
    group.episodes.length > 1 && groupCard(episode, group),
  ];
}

function endNote(reason) {
  if (reason === "terminated") return "by the environment: a goal or a failure";
  return "it was still going";
}

function clipCard({ clip, step }, run) {
  // A report holds only some of the clips.
  if (!clip || !fileUrl(run.name, clip)) return null;
  return card("Clip", null, h("div.clips", clipPlayer(run, clip, formatSteps(step))));
}

function notStoredNotice({ split, episodes }) {
  const opening = "This episode's observations and actions were not stored.";
  if (split === "train") return notice("info", `${opening} Only evaluations keep some.`);
  if (episodes.some(({ trajectory }) => trajectory)) {
    return notice("info", `${opening} The table below says which episodes have them.`);
  }
  return notice("info", `${opening} The run is from before Treadle kept them.`);
}

function trajectoryCharts({ steps, agents, agents_left_out }) {
  const hint =
    "The horizontal axes count environment steps. An observation comes before its action.";
  return [
    h("div.toolbar", resetButton("Reset zoom", ["from", "to"]), h("span.hint", hint)),
    agents.map((agent) => agentCharts(agent, steps)),
    agents_left_out > 0 && h("p.hint", `${count(agents_left_out, "more agent")} not stored.`),
  ];
}

function agentCharts({ name, observations, actions, rewards, returns, left_out }, steps) {
  const cards = [
    observations.map((series) => seriesCard(series, steps, seriesColour(0))),
    actions.map((series) => seriesCard(series, steps, seriesColour(1))),
    seriesCard({ name: "reward", values: rewards }, steps, seriesColour(2)),
    seriesCard({ name: "return so far", values: returns }, steps, seriesColour(2)),
  ];
  return [name && h("h2", name), h("div.charts", cards), h("p.hint", leftOutText(left_out))];
}

function leftOutText({ observations, actions, images }) {
  const parts = [];
  if (observations) parts.push(count(observations, "more observed value"));
  if (actions) parts.push(count(actions, "more action value"));
  if (images.length) parts.push(`the images (${images.join(", ")})`);
  return parts.length > 0 && `Not stored: ${parts.join(", ")}.`;
}

function seriesCard({ name, values, discrete }, steps, colour) {
  const trace = lineTrace({ x: steps, y: values, name }, colour, PLACE);
  // A choice holds until the next one, and has no values in between.
  trace.line = { color: colour, width: 1.5, shape: discrete ? "hv" : "linear" };
  const layout = { xaxis: zoomedAxis(), yaxis: discrete ? choiceAxis(values) : {} };
  const chart = plot(`${name} by environment step`, [trace], layout, ZOOM_TO_RANGE);
  return h("section.card.short", h("header", h("h2", name)), chart);
}

/** Returns the layout of an axis that has no ticks between two choices. */
function choiceAxis(values) {
  const known = values.filter((value) => value !== null);
  const range = Math.max(...known) - Math.min(...known);
  return { dtick: Math.max(1, Math.ceil(range / 4)) };
}

function groupCard(chosen, { episodes, step }) {
  const rows = episodes
    .toSorted((a, b) => a.reward - b.reward)
    .map((episode) => {
      const href = addressWith({ id: episode.id, from: null, to: null });
      const attributes = { href, "aria-current": episode === chosen && "true" };
      const stored = [episode.trajectory && "observations and actions", episode.clip && "clip"];
      return [
        h("a", attributes, formatNumber(episode.reward)),
        formatNumber(episode.length),
        endChip(episode.end_reason, "control"),
        stored.filter(Boolean).join(", "),
      ];
    });
  const title = `The episodes of ${formatSteps(step)}, worst first`;
  return card(title, null, table(title, ["Return", "Length", "End", "Stored"], rows));
}
