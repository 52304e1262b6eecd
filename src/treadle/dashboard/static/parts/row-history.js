// A row's reward each time that it came up, with links to those times.

import { isReport } from "api";
import { bandTraces, lineTrace, stepAxis } from "charts";
import { button } from "controls";
import { h } from "dom";
import { formatNumber } from "format";
import { plot } from "plot";
import { address, navigate } from "route";
import { cssVariable, seriesColour } from "theme";
import { card, removalText } from "widgets";

export function historyCard(group, run) {
  const title = "This row across training";
  const removal = removalText(group.removed);
  if (group.history.length === 1) {
    const hint = removal ? `No other time is stored. ${removal}` : "It has come up only once.";
    return card(title, hint);
  }
  const buttons = !isReport && historyButtons(group, run);
  if (group.history.every(({ reward }) => reward === null)) {
    return card(title, `No reply of the model's own has a reward. ${removal}`, buttons);
  }
  const hint = `The mean reward and range of the model's own replies, each time. ${removal}`;
  return card(title, hint, historyChart(group), buttons);
}

function historyChart(group) {
  const visits = group.history.filter(({ reward }) => reward !== null);
  const curve = {
    name: "mean reward",
    x: visits.map((visit) => visit.step),
    y: visits.map((visit) => visit.reward),
    low: visits.map((visit) => visit.least),
    high: visits.map((visit) => visit.most),
  };
  const thisStep = {
    type: "line",
    x0: group.step,
    x1: group.step,
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color: cssVariable("faint"), width: 1, dash: "dot" },
  };
  function click({ points }) {
    if (!isReport) navigate({ id: visits[points[0].pointIndex].id });
  }

  const colour = seriesColour(0);
  const traces = [...bandTraces(curve, colour), lineTrace(curve, colour)];
  const layout = { xaxis: { ...stepAxis(curve.x), fixedrange: true }, shapes: [thisStep] };
  return plot("This row's reward by step", traces, layout, { click });
}

function historyButtons({ history, step, split, row }, run) {
  const index = history.findIndex((visit) => visit.step === step);
  const earlier = history[index - 1];
  const later = history[index + 1];
  const href = address({ view: "episodes", run: run.name, split, row });
  return h(
    "div.toolbar",
    visitButton("earlier", earlier, earlier ? `← Step ${formatNumber(earlier.step)}` : "← Earlier"),
    visitButton("later", later, later ? `Step ${formatNumber(later.step)} →` : "Later →"),
    h("a.button", { href }, "All its episodes"),
  );
}

function visitButton(id, visit, text) {
  return button(text, () => navigate({ id: visit.id }), { id, isEnabled: Boolean(visit) });
}
