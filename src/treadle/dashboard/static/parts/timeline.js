// The chart of what each process was doing, and when.

import { ZOOM_TO_RANGE, legendItem, zoomedAxis } from "charts";
import { resetButton } from "controls";
import { h } from "dom";
import { count, formatDuration, formatSteps } from "format";
import { plot, plotlyLabel } from "plot";
import { cssVariable } from "theme";
import { card } from "widgets";

const LANE_PIXELS = 34;
const AXIS_PIXELS = 50;
const ACTIVITIES = {
  sample: { name: "sampling", variable: "series-0" },
  reward: { name: "rewards and tasks", variable: "series-1" },
  learn: { name: "learning", variable: "series-2" },
  weights: { name: "moving weights", variable: "series-3" },
  evaluate: { name: "evaluating", variable: "series-5" },
  checkpoint: { name: "saving", variable: "series-6" },
  wait: { name: "waiting", variable: "idle" },
  parked: { name: "parked", variable: "grid" },
  other: { name: "logging and the rest", variable: "series-4" },
};

/** Returns the name and the colour with which an activity is shown. */
export function appearance(activity) {
  if (!Object.hasOwn(ACTIVITIES, activity)) return { name: activity, colour: cssVariable("faint") };
  const { name, variable } = ACTIVITIES[activity];
  return { name, colour: cssVariable(variable) };
}

export function timelineCard(timeline) {
  if (!timeline) {
    return card("Timeline", "The run folder has none for these steps. Only the newest are kept.");
  }
  const spans = timeline.spans.map(namedSpan);
  const traces = [];
  const legendItems = [];
  for (const [activity, activitySpans] of Map.groupBy(spans, (span) => span.activity)) {
    const { name, colour } = appearance(activity);
    traces.push(timelineTrace(activitySpans, name, colour));
    legendItems.push(legendItem(colour, name));
  }
  return h(
    "section.card",
    h("header", h("h2", "Timeline"), h("ul.legend", legendItems)),
    plot("What each process was doing, by time", traces, timelineLayout(timeline), ZOOM_TO_RANGE),
    h("div.toolbar", resetButton("Reset zoom", ["from", "to"]), h("p.hint", hintText(timeline))),
  );
}

/** Names the fields of a span, which the server sends as a list. Its times are in seconds. */
function namedSpan([lane, activity, start, length, step]) {
  return { lane, activity, start, length, step };
}

function timelineTrace(spans, name, colour) {
  const describe = (span) =>
    plotlyLabel(`${name}, ${formatDuration(span.length)}, step ${span.step}`);
  return {
    type: "bar",
    orientation: "h",
    y: spans.map((span) => span.lane),
    base: spans.map((span) => span.start),
    x: spans.map((span) => span.length),
    width: 0.72,
    hovertext: spans.map(describe),
    hoverinfo: "text",
    marker: { color: colour, line: { width: 0 } },
  };
}

function timelineLayout({ lanes, resumes }) {
  return {
    height: AXIS_PIXELS + LANE_PIXELS * lanes.length,
    barmode: "overlay",
    hovermode: "closest",
    shapes: resumes.map(resumeLine),
    xaxis: { ticksuffix: " s", showgrid: true, exponentformat: "none", ...zoomedAxis() },
    yaxis: {
      tickvals: [...lanes.keys()],
      ticktext: lanes.map((lane) => `${plotlyLabel(lane)} `),
      showgrid: false,
      // The range runs downwards, so that the first lane is at the top.
      range: [lanes.length - 0.5, -0.5],
    },
  };
}

function resumeLine({ at }) {
  const line = { color: cssVariable("text"), width: 2, dash: "dot" };
  return { type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line };
}

function hintText({ steps, hidden, resumes }) {
  const sentences = [`This chart has ${formatSteps(...steps)}.`];
  if (resumes.length) {
    const pauses = resumes.map(({ paused }) => formatDuration(paused)).join(", ");
    sentences.push(`A dotted line marks a resume. The pause before it is left out (${pauses}).`);
  }
  if (hidden > 0) sentences.push(`${count(hidden, "more worker")} not shown.`);
  return sentences.join(" ");
}
