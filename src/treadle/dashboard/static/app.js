// The frame of the page: the list of runs, the tabs, and keeping the view up to date.

import { apiUrl, isReport, request } from "api";
import { forgetRemovedCharts } from "charts";
import { compareView, comparedRuns } from "compare";
import { fill, h, notice, region } from "dom";
import { episodesView } from "episodes";
import { formatDuration, formatNumber } from "format";
import { groupView } from "group";
import { overviewView } from "overview";
import { address, currentRoute, navigate } from "route";
import { timeView } from "time";

const POLL_MILLISECONDS = 3000;
// This keeps an empty choice of runs apart from no choice, which compares the similar runs.
const NO_RUN = "-";
const TABS = { overview: "Overview", episodes: "Episodes", time: "Time", compare: "Compare" };

// A view is built from the route, the chosen run and all runs. It has an `element`, and an
// `update(run)` that fetches its data, at first and whenever a run that it shows has changed.
const VIEWS = { overview: overviewView, episodes: episodesView, group: groupView, time: timeView };
if (!isReport) VIEWS.compare = compareView;

const runList = region("ul.runs", runListItems);
const heading = region("header.run", runHeading);
const connectionError = h("div.stack");
const runStatus = region("div.stack", statusNotice);
const viewError = h("div.stack");
const viewArea = h("div.stack");
const main = h(
  "main.stack",
  { tabindex: -1 },
  heading,
  connectionError,
  runStatus,
  viewError,
  viewArea,
);
const darkScheme = matchMedia("(prefers-color-scheme: dark)");

let runs = [];
let view = null;
// This says what the view was last shown for: its name, its address, and its runs' stamps.
let shown = null;

/** Returns the run that the address names, or else the one that was written to last. */
function chosenRun(route) {
  if (isReport || !route.run) return runs.toSorted(newestFirst)[0];
  const missing = { name: route.run, state: "missing", why: "There is no such run here." };
  return runs.find((run) => run.name === route.run) ?? missing;
}

/** Orders runs by age. Those that are unreadable have none, and come last. */
function newestFirst(a, b) {
  if (a.age === b.age) return 0;
  return (a.age ?? Infinity) - (b.age ?? Infinity);
}

function stateDot(state) {
  return h("i.dot", { "data-state": state });
}

/** Returns a link for each run, or a checkbox while runs are being compared. */
function runListItems({ items, chosen, compared, tab }) {
  return items.map((run, index) => {
    const id = `run-${index}`;
    if (compared) return h("li", h("label", runCheckbox(id, run.name, compared), runLabel(run)));
    const attributes = { id, href: address({ view: tab, run: run.name }) };
    if (run.name === chosen) attributes["aria-current"] = "true";
    return h("li", h("a", attributes, runLabel(run)));
  });
}

function runLabel({ name, state, step, reward }) {
  const notes = [state];
  if (step > 0) notes.push(`step ${formatNumber(step)}`);
  if (typeof reward === "number") notes.push(formatNumber(reward));
  return h("div", h("span.name", stateDot(state), name), h("span.hint", notes.join(" · ")));
}

function runCheckbox(id, name, compared) {
  const checked = compared.includes(name);
  function onchange() {
    const others = compared.filter((other) => other !== name);
    if (checked) navigate({ with: [NO_RUN, ...others] });
    else navigate({ with: [NO_RUN, ...others, name] });
  }
  return h("input", { id, type: "checkbox", checked, onchange });
}

function runHeading({ name, state, subject, algorithm, tab }) {
  const actions = [];
  // A run that cannot be read has no subject.
  if (!isReport && subject) {
    const href = apiUrl("report", { run: name });
    actions.push(h("a.button", { href, download: true }, "Save report"));
  }
  const label = "Switch between light and dark";
  actions.push(h("button", { id: "theme", onclick: switchTheme, "aria-label": label }, "◐"));
  return [
    h("div.title", h("h1", name), h("span.chip", stateDot(state), state)),
    h("div.actions", actions),
    h("p.hint", [subject, algorithm].filter(Boolean).join(" · ")),
    tabBar(name, tab),
  ];
}

function tabBar(runName, chosenTab) {
  const links = [];
  for (const [tab, title] of Object.entries(TABS)) {
    if (!(tab in VIEWS)) continue;
    const attributes = { id: `tab-${tab}`, href: address({ view: tab, run: runName }) };
    if (tab === chosenTab) attributes["aria-current"] = "page";
    links.push(h("a", attributes, title));
  }
  return h("nav.tabs", { "aria-label": "Views" }, links);
}

function statusNotice({ state, why, silentSeconds }) {
  if (state === "silent") {
    const remedy = "If the run was killed, treadle resume goes on from its last checkpoint.";
    return notice("warning", `No news for over ${formatDuration(silentSeconds)}. ${remedy}`);
  }
  if (state === "failed") return notice("error", h("b", "The run failed"), h("pre", why));
  if (state === "unreadable" || state === "missing") return notice("error", why);
  return null;
}

/** Returns how long a run has been silent, rounded down so that its notice seldom changes. */
function roundedSilence({ state, age }) {
  if (state !== "silent") return null;
  if (age < 60) return 15;
  return 60 * Math.floor(age / 60);
}

/** Writes the run and a view that exists into the address, and returns the route. */
function completeRoute(run) {
  const route = currentRoute();
  if (!Object.hasOwn(VIEWS, route.view)) route.view = "overview";
  history.replaceState(null, "", address({ ...route, run: run.name }));
  return currentRoute();
}

function showFrame(route, run, compared) {
  const { name, state, subject, algorithm, why } = run;
  const tab = route.view === "group" ? "episodes" : route.view;
  const items = runs.map(({ name, state, step, reward }) => ({ name, state, step, reward }));
  runList.show({ items, chosen: name, compared, tab });
  heading.show({ name, state, subject, algorithm, tab });
  runStatus.show({ state, why, silentSeconds: roundedSilence(run) });
  document.title = `${name} · Treadle`;
}

function buildView(route, run) {
  // Keeping the height until the same view is filled again keeps the scroll position.
  if (shown?.viewName === route.view) viewArea.style.minHeight = `${viewArea.offsetHeight}px`;
  else viewArea.style.minHeight = "";
  // A run that is missing or unreadable has no kind, and nothing of its own to show.
  if (run.kind || route.view === "compare") view = VIEWS[route.view](route, run, runs);
  else view = null;
  fill(viewArea, view?.element);
  fill(viewError);
  forgetRemovedCharts();
}

async function updateView(run) {
  // The user may have gone elsewhere by the time that the answer comes.
  const shownAtStart = shown;
  try {
    await view?.update(run);
    if (shownAtStart === shown) fill(viewError);
  } catch (error) {
    if (shownAtStart === shown) fill(viewError, notice("error", error.message));
    // Without a stamp, the next poll tries again.
    shownAtStart.stamp = null;
  }
  viewArea.style.minHeight = "";
}

/** Builds the view if the address has changed, and updates it if one of its runs has. */
async function render({ rebuild = false } = {}) {
  const run = chosenRun(currentRoute());
  if (!run) {
    fill(viewArea, notice("warning", "There are no runs here yet. They appear as they start."));
    return;
  }
  const route = completeRoute(run);
  const focusedId = document.activeElement.id;
  let compared = null;
  if (route.view === "compare") compared = comparedRuns(route, run, runs);
  showFrame(route, run, compared);

  const viewKey = JSON.stringify([route, compared, run.kind]);
  const stamp = stampOf(compared ?? [run.name]);
  const needsBuilding = rebuild || viewKey !== shown?.viewKey;
  if (needsBuilding) buildView(route, run);
  restoreFocus(focusedId);
  if (!needsBuilding && stamp === shown.stamp) return;

  shown = { viewName: route.view, viewKey, stamp };
  await updateView(run);
  restoreFocus(focusedId);
}

/** Returns a text that changes whenever one of these runs does. */
function stampOf(names) {
  const namedRuns = runs.filter((run) => names.includes(run.name));
  return namedRuns.map((run) => run.stamp).join();
}

/** Gives the focus back to a control that has been built again, unless another has taken it. */
function restoreFocus(id) {
  if (!id || document.activeElement !== document.body) return;
  document.getElementById(id)?.focus({ preventScroll: true });
}

async function poll() {
  try {
    if (!document.hidden || !shown) {
      runs = await request("runs");
      fill(connectionError);
      await render();
    }
  } catch (error) {
    fill(connectionError, notice("error", error.message));
  }
  if (!isReport) setTimeout(poll, POLL_MILLISECONDS);
}

/** Returns the theme that the user chose, or else the system's. A report stores no choice. */
function preferredTheme() {
  if (!isReport && localStorage.getItem("theme")) return localStorage.getItem("theme");
  return darkScheme.matches ? "dark" : "light";
}

function switchTheme() {
  const theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  if (!isReport) localStorage.setItem("theme", theme);
  applyTheme(theme);
}

function applyTheme(theme) {
  document.documentElement.dataset.theme = theme;
  // Charts hold the colours of the theme that they were drawn in.
  if (shown) render({ rebuild: true });
}

function sidebar() {
  const skipButton = h("button.skip", { onclick: () => main.focus() }, "Skip to the run");
  const icon = h("img", { src: document.querySelector("[rel=icon]").href, alt: "" });
  const isWide = matchMedia("(min-width: 800px)").matches;
  const picker = h("details.picker", { open: isWide }, h("summary", "Runs"), runList);
  return h("aside", skipButton, h("div.brand", icon, "Treadle"), picker);
}

applyTheme(preferredTheme());
darkScheme.addEventListener("change", () => applyTheme(preferredTheme()));
if (isReport) fill(document.body, main);
else fill(document.body, sidebar(), main);
addEventListener("hashchange", () => render());
poll();
