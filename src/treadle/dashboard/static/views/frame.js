// What surrounds each view: the top bar, and a run's heading, state and tabs.

import { apiUrl, isReport, savedAt } from "api";
import { h } from "dom";
import { formatAge, formatSteps, formatTime } from "format";
import { address } from "route";
import { switchTheme } from "theme";
import { VIEWS } from "views";
import { notice, stateChip } from "widgets";

/** Describes the whole page. There are no `route` and `runs` until the server has answered. */
export function frame({ route, runs, connectionError }) {
  const main = h(
    "main.stack",
    { tabindex: -1 },
    connectionError && notice("error", connectionError),
    isReport && snapshotNotice(),
    route && content(route, runs),
  );
  return [topBar(route), main];
}

function topBar(route) {
  const skipToMain = () => document.querySelector("main").focus();
  const icon = h("img", { src: document.querySelector("[rel=icon]").href, alt: "" });
  const themeLabel = "Switch between light and dark";
  const links = ["runs", "compare"].map((view) => viewLink(view, route?.run, route?.view));
  return h(
    "header.top",
    h("button.skip", { onclick: skipToMain }, "Skip to the content"),
    h("span.brand", icon, "Treadle"),
    h("nav.tabs", { "aria-label": "All runs" }, !isReport && links),
    h("button", { id: "theme", onclick: switchTheme, "aria-label": themeLabel }, "◐"),
  );
}

function snapshotNotice() {
  return notice("info", `This is a snapshot of ${formatTime(savedAt)}. It does not change.`);
}

function content(route, runs) {
  const view = VIEWS[route.view];
  if (!view.isOfRun) {
    document.title = `${view.title} · Treadle`;
    return h("div.stack", { key: route.view }, described(view, route, runs));
  }
  const missing = { name: route.run, state: "missing", why: "There is no such run here." };
  const run = runs.find(({ name }) => name === route.run) ?? missing;
  document.title = `${run.name} · Treadle`;
  // A run that is missing or unreadable has no kind, and nothing of its own to show.
  const body = run.kind && described(view, route, run);
  return [
    runHeading(run, view.tab ?? route.view),
    stateNotice(run),
    h("div.stack", { key: `${route.view} of ${run.name}` }, body),
  ];
}

/** Describes a view. A damaged file can have any shape, and must leave the other views usable. */
function described(view, route, subject) {
  try {
    return view.describe(route, subject);
  } catch (error) {
    reportError(error);
    return notice("error", `This view cannot be shown, perhaps for a damaged file: ${error}`);
  }
}

function runHeading(run, chosenTab) {
  const href = apiUrl("report", { run: run.name });
  const canSave = !isReport && run.kind;
  const tabs = [];
  for (const [name, { isOfRun, title, kind = run.kind }] of Object.entries(VIEWS)) {
    if (isOfRun && title && kind === run.kind) tabs.push(viewLink(name, run.name, chosenTab));
  }
  return h(
    "header.heading",
    h("div.title", h("h1", run.name), stateChip(run.state)),
    canSave && h("a.button", { href, download: true }, "Save report"),
    h("p.hint", [run.task, run.subject, run.algorithm].filter(isFirstMention).join(" · ")),
    h("nav.tabs", { "aria-label": "Views" }, tabs),
  );
}

/** A control run's task and its subject are both its environment. */
function isFirstMention(text, index, texts) {
  return Boolean(text) && texts.indexOf(text) === index;
}

function viewLink(view, run, chosenView) {
  const attributes = {
    key: view,
    id: `tab-${view}`,
    href: address({ view, run }),
    "aria-current": view === chosenView && "page",
  };
  return h("a", attributes, VIEWS[view].title);
}

function stateNotice({ state, why, step, age }) {
  if (state === "silent") {
    const lastNews = isReport ? "" : `, ${formatAge(age)}`;
    const text = `The run's last news is of ${formatSteps(step)}${lastNews}.`;
    return notice("warning", `${text} It has probably been killed.`);
  }
  if (state === "stopped") {
    return notice("warning", `The run was stopped after ${formatSteps(step)}${stopCause(why)}.`);
  }
  if (state === "failed") {
    return notice("error", h("b", `The run failed after ${formatSteps(step)}`), h("pre", why));
  }
  if (state === "unreadable" || state === "missing") return notice("error", why);
  return null;
}

function stopCause(why) {
  if (/SIGINT|KeyboardInterrupt/.test(why)) return ", by Ctrl-C";
  if (why.includes("SIGHUP")) return ", because its terminal was closed (SIGHUP)";
  if (why.includes("SIGTERM")) return ", by another program or the system (SIGTERM)";
  return why && `: ${why}`;
}
