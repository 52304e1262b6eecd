// The frame: the list of runs, the tabs, and keeping the view up to date.

import { ask, isReport, link } from "api";
import { forgetRemovedCharts } from "charts";
import { compare, comparedRuns } from "compare";
import { fill, h, notice, region } from "dom";
import { episodes } from "episodes";
import { duration, figure } from "format";
import { group } from "group";
import { overview } from "overview";
import { address, current, go } from "route";
import { time } from "time";

const POLL_MILLISECONDS = 3000;
const NO_RUN = "-"; // keeps an empty choice apart from none made, which compares the runs that are alike
const VIEWS = { overview, episodes, group, time, ...(isReport ? {} : { compare }) };
const TABS = { overview: "Overview", episodes: "Episodes", time: "Time", compare: "Compare" };

const [heading, status] = [region("header.run", runHeading), region("div.stack", statusNotice)];
const [list, connection, failure, stage] = [region("ul.runs", runList), h("div.stack"), h("div.stack"), h("div.stack")];
const picker = h("details.picker", { open: matchMedia("(min-width: 800px)").matches }, h("summary", "Runs"), list);
const main = h("main.stack", { tabindex: -1 }, heading, connection, status, failure, stage);
let [runs, view, shown] = [[], null, null];

function chosenRun({ run }) {
  const latest = runs.toSorted((a, b) => (a.age ?? Infinity) - (b.age ?? Infinity) || 0)[0];
  if (isReport || !run) return latest;
  return runs.find(({ name }) => name === run) ?? { name: run, state: "missing", why: "There is no such run here." };
}

function runList({ items, chosen, compared, tab }) {
  return items.map(({ name, state, step, reward }, place) => {
    const about = [
      h("span.name", h("i.dot", { "data-state": state }), name),
      h("span.hint", state, step > 0 && ` · step ${figure(step)}`, typeof reward === "number" && ` · ${figure(reward)}`),
    ];
    const [id, checked] = [`run-${place}`, compared?.includes(name)];
    const onchange = () => go({ with: [NO_RUN, ...(checked ? compared.filter((own) => own !== name) : [...compared, name])] });
    if (compared) return h("li", h("label", h("input", { id, type: "checkbox", checked, onchange }), h("div", about)));
    const href = address({ view: tab, run: name });
    return h("li", h("a", { id, href, "aria-current": name === chosen && "true" }, h("div", about)));
  });
}

function runHeading({ name, state, subject, algorithm, tab }) {
  const tabs = Object.entries(TABS).filter(([view]) => view in VIEWS).map(([view, title]) =>
    h("a", { id: `tab-${view}`, href: address({ view, run: name }), "aria-current": view === tab && "page" }, title),
  );
  return [
    h("div.title", h("h1", name), h("span.chip", h("i.dot", { "data-state": state }), state)),
    h(
      "div.actions",
      !isReport && subject && h("a.button", { href: link("report", { run: name }), download: true }, "Save report"),
      h("button", { id: "theme", onclick: switchTheme, "aria-label": "Switch between light and dark" }, "◐"),
    ),
    h("p.hint", [subject, algorithm].filter(Boolean).join(" · ")),
    h("nav.tabs", { "aria-label": "Views" }, tabs),
  ];
}

function statusNotice({ state, why, age }) {
  if (state === "silent") return notice("warning", `No news for over ${duration(age)}. If the run was killed, treadle resume goes on from its last checkpoint.`);
  if (state === "failed") return notice("error", h("b", "The run failed"), h("pre", why));
  return ["unreadable", "missing"].includes(state) && notice("error", why);
}

/** Builds the view if the address has changed, and gives it news if a run that it shows has. */
async function show({ afresh = false } = {}) {
  let route = current();
  const run = chosenRun(route);
  if (!run) return fill(stage, notice("warning", "There are no runs here yet. They appear as they start."));
  if (!Object.hasOwn(VIEWS, route.view)) route.view = "overview";
  history.replaceState(null, "", address({ ...route, run: run.name }));
  route = current();
  const [tab, focused] = [route.view === "group" ? "episodes" : route.view, document.activeElement.id];
  const compared = route.view === "compare" ? comparedRuns(route, run, runs) : null;
  const { name, state, subject, algorithm, why } = run;
  const items = runs.map(({ name, state, step, reward }) => ({ name, state, step, reward }));
  list.show({ items, chosen: name, compared, tab });
  heading.show({ name, state, subject, algorithm, tab });
  status.show({ state, why, age: state === "silent" && (run.age < 60 ? 15 : 60 * Math.floor(run.age / 60)) });
  document.title = `${name} · Treadle`;

  const place = JSON.stringify([route, compared, run.kind]);
  const stamp = runs.filter((own) => (compared ?? [name]).includes(own.name)).map((own) => own.stamp).join();
  if (afresh || place !== shown?.place) {
    stage.style.minHeight = shown?.view === route.view ? `${stage.offsetHeight}px` : ""; // keeps the scroll position
    view = run.kind || compared ? VIEWS[route.view](route, run, runs) : null;
    fill(stage, view?.element);
    fill(failure);
    forgetRemovedCharts();
  } else if (stamp === shown.stamp) return refocus(focused);
  const own = (shown = { place, stamp, view: route.view });
  refocus(focused);
  try {
    await view?.update(run);
    if (own === shown) fill(failure);
  } catch (error) {
    if (own === shown) fill(failure, notice("error", error.message));
    own.stamp = null; // so that it is tried again
  }
  stage.style.minHeight = "";
  refocus(focused);
}

function refocus(id) {
  if (id && document.activeElement === document.body) document.getElementById(id)?.focus({ preventScroll: true });
}

async function poll() {
  try {
    if (!document.hidden || !shown) {
      runs = await ask("runs");
      fill(connection);
      await show();
    }
  } catch (error) {
    fill(connection, notice("error", error.message));
  }
  if (!isReport) setTimeout(poll, POLL_MILLISECONDS);
}

function switchTheme() {
  const theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  if (!isReport) localStorage.setItem("theme", theme);
  useTheme(theme);
}

function useTheme(theme) {
  document.documentElement.dataset.theme = theme;
  if (shown) show({ afresh: true });
}

const darkness = matchMedia("(prefers-color-scheme: dark)");
const usualTheme = () => (!isReport && localStorage.getItem("theme")) || (darkness.matches ? "dark" : "light");
darkness.addEventListener("change", () => useTheme(usualTheme()));
useTheme(usualTheme());

const brand = h("div.brand", h("img", { src: document.querySelector("[rel=icon]").href, alt: "" }), "Treadle");
const skip = h("button.skip", { onclick: () => main.focus() }, "Skip to the run");
fill(document.body, !isReport && h("aside", skip, brand, picker), main);
addEventListener("hashchange", () => show());
poll();
