// Who was doing what, where each step's time went, and what was dropped, sent and spent.

import { ask, isReport } from "api";
import { chartGrid, choosingSteps, colour, key, plain, plot, stepAxis, style } from "charts";
import { card, fill, h, problems, region, table, tile } from "dom";
import { bytes, count, duration, figure } from "format";
import { stepRange, wholeRun } from "route";

const LANE_PIXELS = 34;
const ACTIVITIES = {
  sample: ["sampling", "series-0"],
  reward: ["rewards and tasks", "series-1"],
  learn: ["learning", "series-2"],
  weights: ["moving weights", "series-3"],
  evaluate: ["evaluating", "series-5"],
  wait: ["waiting", "idle"],
  parked: ["parked", "grid"],
  other: ["saving and logging", "series-4"],
};

function looks(activity) {
  const [name, shade] = Object.hasOwn(ACTIVITIES, activity) ? ACTIVITIES[activity] : [activity, "faint"];
  return { name, shade: style(shade) };
}

const sum = (values) => values.reduce((total, value) => total + value, 0);

export function time(route, run) {
  const [damage, tiles, charts] = [problems(), region("div.tiles", totals), chartGrid()];
  const timeline = timelineCard();
  const seconds = barsCard("Where each step's time went", "Seconds that the step was held up by each.");
  const drops = barsCard("Drops by reason", "Rows that gave nothing to train on, and episodes that were excluded.");
  const workers = region("div.stack", workerTable);
  return {
    element: [
      damage,
      tiles,
      !isReport && h("div.toolbar", stepRange(), wholeRun(route)),
      timeline,
      h("div.pair", seconds, drops),
      charts,
      workers,
    ],
    async update() {
      const answer = await ask("time", { run: run.name, first: route.first, last: route.last });
      const whole = sum(answer.seconds.map(({ total }) => total));
      const share = (total) => `${Math.round((100 * total) / whole)}%`;
      damage.show(answer.problems);
      tiles.show({ ...answer, timeline: null, charts: null, whole });
      timeline.show(answer.timeline);
      seconds.show(answer.seconds.map((own) => ({ ...own, ...looks(own.name), total: share(own.total) })));
      drops.show(answer.drops.map((own, place) => ({ ...own, shade: colour(place + 3), total: figure(own.total) })));
      charts.show(answer.charts);
      workers.show(answer.workers);
    },
  };
}

function totals({ seconds, whole, evaluating, drops, totals: { weight_bytes, sent_bytes, cost }, workers }) {
  const [longest] = seconds.toSorted((a, b) => b.total - a.total);
  const dropped = (kind) => sum(drops.filter(({ name }) => name.startsWith(kind)).map(({ total }) => total));
  return [
    tile("Training time", duration(whole), evaluating ? `and ${duration(evaluating)} evaluating` : ""),
    longest && tile("Held up most by", looks(longest.name).name, `${Math.round((100 * longest.total) / whole)}% of the time`),
    tile("Rows dropped", figure(dropped("dropped")), `${count(dropped("excluded"), "episode")} excluded`),
    weight_bytes > 0 && tile("All updates, to one worker", bytes(weight_bytes), sent_bytes ? `${bytes(sent_bytes)} sent in all` : ""),
    workers.length > 0 && tile("Cost", figure(cost), `of ${count(workers.length, "remote worker")}`),
  ];
}

function timelineCard() {
  const [legend, drawing, hint] = [h("ul.legend"), plot("What each process was doing, by time"), h("p.hint")];
  const element = h("section.card", h("header", h("h2", "Timeline"), legend), drawing, hint);
  element.show = (timeline) => {
    drawing.hidden = !timeline;
    if (!timeline) return fill(hint, "The run folder has no timeline for these steps. Only the newest are kept.");
    const { steps, lanes, hidden, spans } = timeline;
    const byActivity = [...Map.groupBy(spans, ([, activity]) => activity)].map(([own, some]) => [looks(own), some]);
    const traces = byActivity.map(([{ name, shade }, some]) => {
      const [y, , base, x] = [0, 1, 2, 3].map((place) => some.map((span) => span[place]));
      const hovertext = some.map(([, , , length, step]) => `${plain(name)}, ${duration(length)}, step ${step}`);
      return { type: "bar", orientation: "h", y, base, x, width: 0.72, hovertext, hoverinfo: "text", marker: { color: shade, line: { width: 0 } } };
    });
    const height = 50 + LANE_PIXELS * lanes.length;
    const yaxis = { tickvals: [...lanes.keys()], ticktext: lanes.map((own) => `${plain(own)} `), showgrid: false };
    drawing.style.height = `${height}px`;
    drawing.draw(traces, {
      height,
      barmode: "overlay",
      hovermode: "closest",
      uirevision: "kept",
      xaxis: { ticksuffix: " s", showgrid: true, exponentformat: "none" },
      yaxis: { ...yaxis, range: [lanes.length - 0.5, -0.5] },
    });
    fill(legend, byActivity.map(([{ name, shade }]) => key(shade, name)));
    fill(hint, `Steps ${figure(steps[0])} to ${figure(steps[1])}.`, hidden > 0 && ` ${count(hidden, "more worker")} not shown.`);
  };
  return element;
}

function barsCard(title, hint) {
  const [legend, drawing, none] = [h("ul.legend"), plot(title, choosingSteps), h("p.empty", "None in these steps.")];
  const element = h("section.card", h("header", h("h2", title), legend), drawing, none, h("p.hint", hint));
  element.show = (parts) => {
    [drawing.hidden, none.hidden] = [!parts.length, parts.length > 0];
    fill(legend, parts.map(({ shade, name, total }) => key(shade, name, total)));
    const traces = parts.map(({ x, y, name, shade }) => ({ type: "bar", x, y, name: plain(name), marker: { color: shade, line: { width: 0 } } }));
    if (parts.length) drawing.draw(traces, { barmode: "stack", bargap: 0.12, xaxis: stepAxis(parts[0].x) });
  };
  return element;
}

function workerTable(workers) {
  const headings = ["Worker", "State", "Rollouts a second", "Seconds for a version", "Rows", "Price an hour", "Spent"];
  const cells = ({ name, state, ...own }) => [
    String(name),
    h(`span.chip${state === "barred" ? ".odd" : ""}`, String(state)),
    ...["speed", "delay", "rows", "price", "spent"].map((column) => figure(own[column])),
  ];
  return workers.length > 0 && card("Remote workers", "Since the run was last started.", table(headings, workers.map(cells)));
}
