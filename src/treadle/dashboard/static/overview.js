// The view of a run at a glance: what is wrong, its scores and totals, and its curves.

import { fileUrl, request } from "api";
import { chartGrid } from "charts";
import { stepToolbar } from "controls";
import { card, h, notice, problemList, region, table, tile } from "dom";
import { count, formatDuration, formatNumber } from "format";

// Warnings beyond these are folded away.
const OPEN_WARNINGS = 3;
const MAX_CLIPS = 8;

export function overviewView(route, run) {
  const parameters = { run: run.name, first: route.first, last: route.last };
  const problems = problemList();
  const verdict = region("div.stack", verdictNotice);
  const warnings = region("div.stack", warningList);
  const tiles = region("div.tiles", headlineTiles);
  const toolbar = stepToolbar(route, h("span.hint", "Drag across a chart to zoom."));
  const charts = chartGrid("div.charts.leading");
  const gallery = region("div.stack", (clips) => clipGallery(run.name, clips));

  const otherCharts = chartGrid();
  const otherFold = h("details.fold", h("summary", "All other metrics"), otherCharts);
  async function updateOtherCharts() {
    if (otherFold.open) otherCharts.show(await request("metrics", parameters));
  }
  otherFold.addEventListener("toggle", updateOtherCharts);

  const settings = region("div", (values) => table(["Setting", "Value"], Object.entries(values)));
  const settingsFold = h("details.fold", h("summary", "Settings"), h("div.card", settings));

  async function update({ kind, step, steps, may_stop_sooner, state }) {
    const answer = await request("overview", parameters);
    const messages = [...answer.problems];
    if (!answer.charts.length) messages.push(noStepsMessage(step));
    problems.show(messages);
    verdict.show(answer.verdict);
    warnings.show(answer.warnings);
    tiles.show({ ...answer.headline, kind, step, steps, may_stop_sooner, state });
    charts.show(answer.charts);
    if (run.kind === "control") gallery.show(answer.clips);
    settings.show(answer.settings);
    await updateOtherCharts();
  }
  const notices = [problems, verdict, warnings];
  const element = [...notices, tiles, toolbar, charts, gallery, otherFold, settingsFold];
  return { element, update };
}

function noStepsMessage(lastStep) {
  if (lastStep) return "There are no steps in that range.";
  return "There are no steps to show yet.";
}

function verdictNotice(verdict) {
  // A run that went well has no remedy, and its scores speak for it.
  if (!verdict?.remedy) return [];
  return notice("warning", h("b", "Result"), h("div", `${verdict.message} ${verdict.remedy}`));
}

function warningList(warnings) {
  const notices = warnings.map(warningNotice);
  if (notices.length <= OPEN_WARNINGS) return notices;
  const earlier = notices.slice(OPEN_WARNINGS);
  const summary = h("summary", count(earlier.length, "earlier warning"));
  return [notices.slice(0, OPEN_WARNINGS), h("details.fold", summary, h("div.stack", earlier))];
}

function warningNotice({ message, step, times }) {
  let when = "At the start";
  if (step) when = `Step ${formatNumber(step)}`;
  if (times > 1) when += `, ${times} times in all`;
  const [firstLine, ...otherLines] = message.split("\n");
  const text = h("div", firstLine);
  if (otherLines.length) {
    text.append(h("details", h("summary", "Details"), h("pre", otherLines.join("\n"))));
  }
  return notice("warning", h("b", when), text);
}

function headlineTiles(run) {
  return [rewardTile(run), heldOutTile(run), stepTile(run), timeTile(run), experienceTile(run)];
}

function rewardTile({ kind, reward, recent }) {
  if (!reward) return null;
  const [first, latest] = reward;
  const label = kind === "control" ? "Return" : "Reward";
  return tile(label, formatNumber(latest), `from ${formatNumber(first)} (${recent}-step means)`);
}

function heldOutTile({ held_out, held_out_excluded, scores_training_rows }) {
  if (!held_out) return null;
  const [first, latest] = held_out;
  const notes = [];
  if (first !== latest) notes.push(`from ${formatNumber(first)}`);
  if (held_out_excluded > 0) notes.push(`${formatNumber(held_out_excluded)} excluded`);
  const label = scores_training_rows ? "On training rows" : "Held out";
  return tile(label, formatNumber(latest), notes.join(", "));
}

function stepTile({ state, step, steps, may_stop_sooner, step_seconds }) {
  const hasEndedSooner = may_stop_sooner && state === "finished" && step < steps;
  if (!steps || hasEndedSooner) return tile("Step", formatNumber(step), "");
  const bound = may_stop_sooner ? "at most " : "";
  let note = `of ${bound}${formatNumber(steps)}`;
  const secondsLeft = (steps - step) * step_seconds;
  if (state === "running" && secondsLeft) note += `, ${bound}${formatDuration(secondsLeft)} left`;
  return tile("Step", formatNumber(step), note);
}

function timeTile({ seconds, step_seconds }) {
  let note = "";
  if (step_seconds) note = `${formatDuration(step_seconds)} a step lately`;
  return tile("Training time", formatDuration(seconds), note);
}

function experienceTile({ kind, episodes, excluded, env_steps, updates }) {
  if (kind !== "control") {
    return tile("Episodes", formatNumber(episodes), `${formatNumber(excluded)} excluded`);
  }
  if (env_steps) {
    return tile("Episodes", formatNumber(episodes), `${formatNumber(env_steps)} environment steps`);
  }
  // A control run that learns from logs plays no episodes.
  if (updates > 0) return tile("Updates", formatNumber(updates), "from logs alone");
  return null;
}

function clipGallery(run, clips) {
  // Clips are thinned counting back from the last. That of step 0 and those of no step all stay.
  const stride = Math.ceil(clips.length / MAX_CLIPS);
  const figures = [];
  for (const [index, clip] of clips.entries()) {
    const fromLast = clips.length - 1 - index;
    if (!clip.step || fromLast % stride === 0) figures.push(clipFigure(run, clip));
  }
  let hint = "The first episode of an evaluation.";
  if (!figures.length) {
    hint = "There are none. Train with --video, or run: treadle eval RUN --video";
  }
  return card("Clips", hint, h("div.clips", figures));
}

function clipFigure(run, { name, step, score }) {
  const title = step === null ? name : `Step ${formatNumber(step)}`;
  const caption = [h("b", title)];
  if (score !== null) caption.push(` held-out return ${formatNumber(score)}`);
  return h("figure", clipPlayer(run, name, title), h("figcaption", caption));
}

function clipPlayer(run, name, title) {
  const src = fileUrl(run, name);
  if (name.endsWith(".mp4")) return h("video", { src, controls: true, loop: true, muted: true });
  return h("img", { src, alt: `An episode: ${title}`, loading: "lazy" });
}
