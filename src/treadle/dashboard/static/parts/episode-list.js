// Loads the episodes that a selection matches, a page at a time, and counts them.

import { follow } from "answers";
import { request } from "api";
import { redraw } from "redraw";

// Rows do not move under a reader. The list starts again only when this number changes.
let edition = 0;

export function showNewEpisodes() {
  edition += 1;
  redraw();
}

/**
 * Returns the slot of a list with at least `wanted` episodes, if there are so many.
 *
 * Its value has the `episodes`, where the `next` page begins, and the id of the episode that was
 * the run's `newest` when the list was begun.
 */
export function episodeList(selection, wanted, newest) {
  async function* load(earlier) {
    // An empty list fills as the run goes on, but a search does not start over by itself.
    const goesOn = earlier && (earlier.episodes.length > 0 || selection.text);
    let list = goesOn ? earlier : { episodes: [], next: {}, newest };
    // A search that finds little takes several requests for a page.
    while (list.next && list.episodes.length < wanted) {
      const page = await request("episodes", { ...selection, ...list.next });
      list = { ...list, episodes: [...list.episodes, ...page.episodes], next: page.next };
      yield list;
    }
  }
  const name = `episodes of ${selection.run}`;
  return follow(name, { subject: [selection, edition], version: [wanted, newest], load });
}

/** Returns the `count` of the selected episodes and whether it `isFinal`, or null until then. */
export function episodeCount(selection, list) {
  if (!list.isOfSubject) return null;
  const { episodes, next, newest } = list.value;
  if (!next) return { count: episodes.length, isFinal: true };

  async function* load() {
    let count = 0;
    let position = {};
    while (position) {
      const part = await request("count", { ...selection, ...position });
      count += part.count;
      position = part.next;
      yield { count, isFinal: !position };
    }
  }
  const options = { subject: [selection, newest], load, inBackground: true };
  const total = follow(`count of ${selection.run}`, options);
  return total.isOfSubject ? total.value : null;
}
