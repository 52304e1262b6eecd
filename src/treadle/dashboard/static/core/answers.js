// Holds the data that the views are drawn from.
//
// A view asks for its data each time that it is drawn, and gets what there is so far. If that is
// out of date it is loaded, and the page is drawn again. Until then the old data stays on the page.

import { request } from "api";
import { redraw } from "redraw";

// Each has a `value`, an `error` and `isLoading` for the views, and what it was last loaded for.
const slots = new Map();

/** Returns the answer of one of a run's routes, which is loaded again when the run changes. */
export function answerFor(run, route, parameters = {}) {
  const query = { run: run.name, ...parameters };
  async function* load() {
    yield await request(route, query);
  }
  return follow(`${route} of ${run.name}`, { subject: query, version: run.stamp, load });
}

/**
 * Returns the slot with this name, and keeps it up to date.
 *
 * `load(earlier)` yields the value, perhaps several times as more of it comes. It is called when
 * the `subject` or the `version` changes. If the subject is the same, it gets the earlier value.
 * The page does not count as loading while it waits for a slot that is `inBackground`.
 */
export function follow(name, { subject, version, load, inBackground = false }) {
  if (!slots.has(name)) slots.set(name, { value: null, error: null, inBackground });
  const slot = slots.get(name);
  slot.isWanted = true;

  const subjectJson = JSON.stringify(subject);
  const versionJson = JSON.stringify([version]);
  const isNewSubject = subjectJson !== slot.subjectJson;
  // A new version waits for its turn, or a run that changes quickly would never be shown.
  const isOutOfDate = versionJson !== slot.versionJson && !slot.isLoading;
  if (isNewSubject) {
    slot.error = null;
    slot.isOfSubject = false;
  }
  if (isNewSubject || isOutOfDate) {
    slot.subjectJson = subjectJson;
    slot.versionJson = versionJson;
    fill(slot, load);
  }
  return slot;
}

async function fill(slot, load) {
  // A load gives up when a later one has begun, or no view wants it any more.
  const thisLoad = Symbol();
  slot.currentLoad = thisLoad;
  slot.isLoading = true;
  let error = null;
  try {
    for await (const value of load(slot.isOfSubject ? slot.value : null)) {
      if (slot.currentLoad !== thisLoad) return;
      slot.value = value;
      slot.isOfSubject = true;
      redraw();
    }
  } catch (caught) {
    error = caught.message;
  }
  if (slot.currentLoad !== thisLoad) return;
  // The answer to another question must not stand beside the error.
  if (!slot.isOfSubject) slot.value = null;
  slot.error = error;
  slot.isLoading = false;
  redraw();
}

/** Has all that failed loaded again, when the page is next drawn. */
export function retryFailures() {
  for (const slot of slots.values()) {
    if (slot.error) slot.versionJson = null;
  }
}

/** Forgets what no view has asked for since the last call. */
export function forgetUnwanted() {
  for (const [name, slot] of slots) {
    if (!slot.isWanted) {
      slot.currentLoad = null;
      slots.delete(name);
    }
    slot.isWanted = false;
  }
}

export function isLoading() {
  return [...slots.values()].some((slot) => slot.isLoading && !slot.inBackground);
}
