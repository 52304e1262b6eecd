// The list of runs: a table for each task, whose runs can be compared.

import { h } from "dom";
import { count, formatAge, formatInterval, formatNumber, formatSigned, formatSteps } from "format";
import { address, amend, currentRoute, listWith } from "route";
import { scoredOn, verdictTone } from "verdict";
import { notice, scoreName, stateChip, wrappable } from "widgets";

// This keeps an empty choice of runs apart from no choice, which compares one task's runs.
export const NO_RUN = "-";

// Each column has the value that it is sorted by. A narrow screen leaves the `minor` ones out.
const COLUMNS = {
  name: { title: "Run", value: (run) => run.name, cell: nameCell },
  verdict: {
    title: "Verdict",
    value: (run) => run.verdict?.heading,
    cell: verdictCell,
    minor: true,
  },
  before: {
    title: "Before",
    value: (run) => run.scores?.before.mean,
    cell: beforeCell,
    minor: true,
  },
  after: { title: "After", value: (run) => run.scores?.after?.mean, cell: afterCell },
  gain: { title: "Gain", value: (run) => run.scores?.gain?.mean, cell: gainCell },
  method: { title: "Method", value: (run) => run.algorithm, cell: methodCell, minor: true },
  step: {
    title: "Steps",
    value: (run) => run.step,
    cell: (run) => formatNumber(run.step),
    minor: true,
  },
  age: { title: "Written", value: (run) => run.age, cell: ageCell, minor: true },
};
// A first click on these puts the highest at the top.
const HIGHEST_FIRST = ["before", "after", "gain", "step"];

export function runsView(route, runs) {
  if (!runs.length) return notice("info", "There are no runs here yet. They appear as they start.");
  const ticked = tickedRuns(route);
  const href = address({ view: "compare" });
  const compareLink = h("a.button", { href }, `Compare ${count(ticked.length, "run")}`);
  return [
    h("header.heading", h("h1", "Runs"), ticked.length > 0 && compareLink),
    taskTables(route, runs, ticked),
  ];
}

export function tickedRuns(route) {
  return route.with.filter((name) => name !== NO_RUN);
}

export function taskTables(route, runs, ticked) {
  const byTask = Map.groupBy(runs, (run) => run.task_id ?? "unreadable");
  const tasks = [...byTask.values()].map(([run]) => run.task);
  return [...byTask].map(([taskId, taskRuns]) => {
    const hasNamesake = tasks.filter((task) => task === taskRuns[0].task).length > 1;
    return h(
      "section.card.flush",
      { key: taskId },
      taskHeader(taskRuns, hasNamesake),
      runTable(route, taskId, taskRuns, ticked),
    );
  });
}

function taskHeader(runs, hasNamesake) {
  const [{ task, kind }] = runs;
  if (!task) return h("header", h("h2", "Runs that cannot be read"));
  let hint = `The mean ${scoreName(kind)}, and the gain with its 95% interval.`;
  if (hasNamesake) hint += " The other table of this name may differ in its rows, code or scoring.";
  const href = address({ view: "compare", with: runs.map(({ name }) => name) });
  const link = runs.length > 1 && h("a", { href }, `Compare these ${runs.length}`);
  return h("header", h("div", h("h2", task), h("p.hint", hint)), link);
}

function runTable(route, taskId, runs, ticked) {
  const sort = Object.hasOwn(COLUMNS, route.sort) ? route.sort : "name";
  const isDescending = route.descending === "true";
  const headings = Object.keys(COLUMNS).map((name) =>
    sortHeading(name, taskId, sort, isDescending),
  );
  const head = h("tr", h("th.tick", { scope: "col", "aria-label": "Compare" }), headings);
  const rows = sorted(runs, COLUMNS[sort], isDescending).map((run) => runRow(run, ticked));
  return h("table.runs", h("thead", head), h("tbody", rows));
}

function sortHeading(name, taskId, sort, isDescending) {
  const isChosen = name === sort;
  const nextIsDescending = isChosen ? !isDescending : HIGHEST_FIRST.includes(name);
  const onclick = () => amend({ sort: name, descending: nextIsDescending || null });
  const direction = isDescending ? "descending" : "ascending";
  const attributes = { scope: "col", "data-column": name, "aria-sort": isChosen && direction };
  const button = h("button.sort", { id: `sort-${taskId}-${name}`, onclick }, COLUMNS[name].title);
  return h(COLUMNS[name].minor ? "th.minor" : "th", attributes, button);
}

/** Sorts runs by a column. Those that have no value in it come last. */
function sorted(runs, { value }, isDescending) {
  const known = runs.filter((run) => value(run) !== undefined);
  const unknown = runs.filter((run) => value(run) === undefined);
  known.sort((a, b) => compareValues(value(a), value(b)));
  if (isDescending) known.reverse();
  return [...known, ...unknown];
}

function compareValues(a, b) {
  if (typeof a === "number") return a - b;
  return a.localeCompare(b, "en", { numeric: true });
}

function runRow(run, ticked) {
  function onchange({ target }) {
    const names = listWith(ticked, run.name, target.checked);
    const needsMark = !names.length && currentRoute().view === "compare";
    amend({ with: needsMark ? [NO_RUN] : names });
  }
  const checked = ticked.includes(run.name);
  const label = `Compare ${run.name}`;
  const checkbox = h("input", { type: "checkbox", checked, onchange, "aria-label": label });
  const cells = Object.values(COLUMNS).map(({ cell, minor }) =>
    h(minor ? "td.minor" : "td", cell(run)),
  );
  return h("tr", { key: run.name }, h("td.tick", checkbox), cells);
}

function nameCell(run) {
  const { name, state } = run;
  const attributes = { id: `run-${name}`, href: address({ view: "overview", run: name }) };
  const verdict = h("p.for-narrow", verdictCell(run));
  return [h("a.name", attributes, wrappable(name)), " ", stateChip(state), verdict];
}

function verdictCell({ verdict, why }) {
  if (!verdict) return h("span.hint", why);
  return h(`span.${verdictTone(verdict.kind)}`, verdict.heading);
}

function beforeCell({ scores }) {
  if (!scores) return "–";
  return [formatNumber(scores.before.mean), h("p.hint", formatSteps(scores.before.step))];
}

function afterCell({ scores, kind }) {
  if (!scores?.after) return h("span.hint", "not scored");
  const { mean, step } = scores.after;
  return [
    h("b", formatNumber(mean)),
    h("p.hint", `${formatSteps(step)}, ${scoredOn(scores, kind)}`),
  ];
}

function gainCell({ scores }) {
  if (!scores?.gain) return "–";
  const { mean, interval } = scores.gain;
  return [formatSigned(mean), h("p.hint", formatInterval(interval, formatSigned))];
}

function methodCell({ kind, subject, algorithm }) {
  // The end of a model's name or path is what tells it from others.
  const model = kind === "language" && subject.split("/").at(-1);
  return [algorithm, h("p.hint", { title: subject }, model)];
}

function ageCell({ age }) {
  return age !== undefined && h("span.hint", formatAge(age));
}
