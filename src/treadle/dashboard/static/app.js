// Draws the page, as a function of its address and of the data that has come so far.
//
// Nothing else changes the page. A control changes the address, an answer arrives or the list of
// runs is polled, and `draw` then describes the whole page again. `patch` applies the difference.

import { forgetUnwanted, isLoading, retryFailures } from "answers";
import { hasAnswer, isReport, request } from "api";
import { patch } from "dom";
import { frame } from "frame";
import { arrive, settle, startKeepingPlace } from "place";
import { drawWith } from "redraw";
import { address, currentRoute, followLink } from "route";
import { startTheme } from "theme";
import { VIEWS } from "views";

const POLL_MILLISECONDS = 3000;

// This is null until the server has first answered.
let runs = null;
let connectionError = null;
// This names the view, the run and the episode that were last drawn.
let shownPage = null;
let isDrawing = false;

/** Returns the route with a view that exists, and with a run if the view is of one. */
function completed(route) {
  const newest = runs.toSorted(newestFirst)[0];
  let view = route.view;
  if (isReport && hasAnswer("compare")) {
    view = "compare";
  } else if (!Object.hasOwn(VIEWS, view) || (isReport && !VIEWS[view].isOfRun)) {
    view = runs.length === 1 || route.run ? "overview" : "runs";
  }
  if (!VIEWS[view].isOfRun) return { ...route, view };
  if (isReport) return { ...route, view, run: newest.name };
  if (!route.run && !newest) return { ...route, view: "runs" };
  return { ...route, view, run: route.run ?? newest.name };
}

/** Orders runs by age. Those that are unreadable have none, and come last. */
function newestFirst(a, b) {
  if (a.age === b.age) return 0;
  return (a.age ?? Infinity) - (b.age ?? Infinity);
}

function draw() {
  // Removing a field that has been typed in makes it report a change, in the middle of a drawing.
  if (isDrawing) {
    queueMicrotask(draw);
    return;
  }
  isDrawing = true;
  try {
    drawPage();
  } finally {
    isDrawing = false;
  }
}

function drawPage() {
  if (!runs) {
    patch(document.body, frame({ connectionError }));
    return;
  }
  const route = completed(currentRoute());
  if (address(route) !== location.hash) history.replaceState(history.state, "", address(route));

  const page = JSON.stringify([route.view, route.run, route.id]);
  if (page !== shownPage) arrive();
  shownPage = page;

  const focused = document.activeElement;
  patch(document.body, frame({ route, runs, connectionError }));
  forgetUnwanted();

  const main = document.querySelector("main");
  // Without this, the keyboard would start again at the top of the page.
  if (!focused.isConnected) main.focus({ preventScroll: true });
  main.setAttribute("aria-busy", String(isLoading()));
  if (!isLoading()) settle();
}

async function loadRuns() {
  try {
    runs = await request("runs");
    connectionError = null;
    retryFailures();
  } catch (error) {
    connectionError = error.message;
  }
}

async function poll() {
  const isNeeded = !document.hidden || !runs;
  if (isNeeded) await loadRuns();
  if (!isReport) setTimeout(poll, POLL_MILLISECONDS);
  if (isNeeded) draw();
}

startTheme();
startKeepingPlace();
drawWith(draw);
addEventListener("click", followLink);
addEventListener("popstate", () => {
  if (history.state) arrive();
  draw();
});
poll();
