// The view that a run opens on: its verdict, its warnings, its totals and its curves.

import { answerFor } from "answers";
import { isReport } from "api";
import { chartCards } from "charts";
import { clipGallery } from "clips";
import { fold, stepToolbar } from "controls";
import { h } from "dom";
import { count, formatDuration, formatNumber, formatSteps } from "format";
import { verdictCard } from "verdict";
import { warningList } from "warnings";
import { errorNotice, notice, problemNotices, rangeNotice, scoreName, table, tile } from "widgets";

export function overviewView(route, run) {
  const steps = { first: route.first, last: route.last };
  const outcome = answerFor(run, "outcome");
  const overview = answerFor(run, "overview", steps);
  const answer = overview.value;
  return [
    errorNotice(outcome),
    outcome.value && verdictCard(outcome.value, run),
    answer && problemNotices(answer.problems),
    answer && warningList(answer.warnings),
    answer && h("div.tiles", tiles(answer, run)),
    stepToolbar("Drag across a chart to zoom."),
    errorNotice(overview),
    answer?.charts.length === 0 && notice("info", "There are no steps to show yet."),
    rangeNotice(route, run),
    answer && h("div.charts.leading", chartCards(answer.charts, route)),
    answer && run.kind === "control" && clipGallery(run, answer.clips),
    fold("All other metrics", "metrics", () => otherCharts(route, run, steps)),
    fold("Settings", "settings", () => answer && settingsCard(answer.settings)),
  ];
}

function otherCharts(route, run, steps) {
  const metrics = answerFor(run, "metrics", steps);
  return [errorNotice(metrics), h("div.charts", chartCards(metrics.value ?? [], route))];
}

function settingsCard(settings) {
  return h("div.card", table("Settings", ["Setting", "Value"], Object.entries(settings)));
}

function tiles({ totals, training }, run) {
  return [
    training && trainingTile(training, run),
    stepTile(run, totals),
    timeTile(totals),
    experienceTile(run, totals),
  ];
}

function trainingTile({ first, latest }, run) {
  const label = `Training ${scoreName(run.kind)}, ${formatSteps(...latest.steps)}`;
  const hasEarlier = first.steps[0] < latest.steps[0];
  const note = hasEarlier && `from ${formatNumber(first.mean)} in ${formatSteps(...first.steps)}`;
  return tile(label, formatNumber(latest.mean), note);
}

function stepTile({ state, step, steps, may_stop_sooner }, { step_seconds }) {
  const hasEndedSooner = may_stop_sooner && state === "finished" && step < steps;
  if (!steps || hasEndedSooner) return tile("Step", formatNumber(step), "");
  const bound = may_stop_sooner ? "at most " : "";
  let note = `of ${bound}${formatNumber(steps)}`;
  const secondsLeft = (steps - step) * step_seconds;
  const isLive = state === "running" && !isReport;
  if (isLive && secondsLeft) note += `, ${bound}${formatDuration(secondsLeft)} left`;
  return tile("Step", formatNumber(step), note);
}

function timeTile({ seconds, step_seconds }) {
  const note = step_seconds > 0 && `${formatDuration(step_seconds)} a step lately`;
  return tile("Training time", formatDuration(seconds), note);
}

function experienceTile({ kind }, { episodes, excluded, held_out_excluded, env_steps, updates }) {
  if (kind !== "control") {
    let note = `${formatNumber(excluded)} excluded`;
    if (held_out_excluded)
      note += `, and ${formatNumber(held_out_excluded)} of the last evaluation`;
    return tile("Training episodes", formatNumber(episodes), note);
  }
  if (env_steps) {
    return tile("Training episodes", formatNumber(episodes), count(env_steps, "environment step"));
  }
  // A control run that learns from logs plays no episodes.
  if (updates > 0) return tile("Updates", formatNumber(updates), "from logs alone");
  return null;
}
