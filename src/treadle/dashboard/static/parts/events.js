// Steps through an episode's events: a list of them, beside all that the chosen one holds.
//
// The address has the chosen event as `event=EPISODE-STEP`, and the chosen role as `actor`.

import { button, choice } from "controls";
import { h } from "dom";
import { count } from "format";
import { amend } from "route";
import { card } from "widgets";

// This stands for the episode's own calls. No role's name can have brackets.
const NO_ROLE = "(episode)";
// A task with one model call has only a message and a stop, which its conversation already shows.
const FEWEST_SHOWN = 3;

// For each kind of event: its line in the list, and the labels of the fields that it shows.
const KINDS = {
  spawn: { summary: ({ child }) => `starts ${child}`, fields: { child: "Sub-agent" } },
  message: {
    summary: messageSummary,
    fields: { text: "Text", end_reason: "End reason" },
  },
  tool_call: {
    summary: (event) => `calls ${event.name}(${asText(event.arguments)})`,
    fields: {
      name: "Tool",
      arguments: "Arguments",
      rewritten: "Rewritten to",
      result: "Result",
      error: "Error",
    },
  },
  aggregate: {
    summary: ({ result }) => `aggregates: ${result}`,
    fields: { sources: "Model calls", result: "Result" },
  },
  note_read: {
    summary: ({ name }) => `reads the note ${name}`,
    fields: { name: "Note", version: "Version", text: "Text" },
  },
  note_write: {
    summary: ({ name }) => `writes the note ${name}`,
    fields: { name: "Note", version: "Version", text: "Text", stale: "Changed since read" },
  },
  stop: {
    summary: ({ of, reason }) => `ends the ${of}: ${reason}`,
    fields: { reason: "Reason" },
  },
};

export function eventsCard(episode, route) {
  const all = (episode.events ?? []).filter(({ kind }) => Object.hasOwn(KINDS, kind));
  const firstBreaking = all.find((event) => event.broke);
  if (all.length < FEWEST_SHOWN && !firstBreaking) return null;

  const roles = [...new Set(all.flatMap(rolesOf))];
  const hasRoleFilter = roles.includes(route.actor);
  const shown = hasRoleFilter ? all.filter((event) => rolesOf(event).includes(route.actor)) : all;
  const current =
    shown.find((event) => eventId(episode, event) === route.event) ??
    shown.find((event) => event.broke) ??
    shown[0];
  const place = shown.indexOf(current);

  function goTo(event, otherChanges = {}) {
    if (!event) return;
    amend({ event: eventId(episode, event), ...otherChanges });
    scrollToChosen();
  }

  function onkeydown(press) {
    const targets = {
      ArrowUp: shown[place - 1],
      ArrowLeft: shown[place - 1],
      ArrowDown: shown[place + 1],
      ArrowRight: shown[place + 1],
      Home: shown[0],
      End: shown.at(-1),
    };
    const hasModifier = press.altKey || press.ctrlKey || press.metaKey;
    // The menu of roles needs these keys itself.
    if (!Object.hasOwn(targets, press.key) || hasModifier || press.target.matches("select")) return;
    press.preventDefault();
    goTo(targets[press.key]);
  }

  const toolbar = h(
    "div.toolbar",
    button("Previous", () => goTo(shown[place - 1]), { isEnabled: place > 0 }),
    button("Next", () => goTo(shown[place + 1]), { isEnabled: place < shown.length - 1 }),
    firstBreaking && button("First broken step", () => goTo(firstBreaking, { actor: null })),
    roles.length > 1 && roleMenu(roles),
    h("span.hint.for-mouse", "The arrow keys step too."),
  );
  const listAttributes = {
    id: "event-list",
    "data-episode": episode.id,
    role: "listbox",
    tabindex: 0,
    "aria-label": "Events",
    "aria-activedescendant": `event-${current.step}`,
  };
  const rows = shown.map((event) => eventRow(event, event === current, () => goTo(event)));
  const isOpening = document.getElementById("event-list")?.dataset.episode !== String(episode.id);
  if (isOpening) {
    // The list is on the page only once this description has been drawn.
    queueMicrotask(scrollToChosen);
  }
  const list = h("div.event-list", listAttributes, rows);
  const body = h("div.events", { onkeydown }, toolbar, list, eventDetails(current));
  return card("Events", sizeHint(all), body);
}

function messageSummary({ to, text }) {
  if (to !== null) return `tells ${roleName(to)}: ${text}`;
  return text ? `replies: ${text}` : "replies without text";
}

function roleMenu(roles) {
  const options = [["", "All"], ...roles];
  return choice("Role", "actor", options, "", { ignoresOthers: true, keepsEpisode: true });
}

function eventId(episode, event) {
  return `${episode.id}-${event.step}`;
}

function roleName(role) {
  return role || NO_ROLE;
}

/** Returns the role that acted, and any that it started or told something. */
function rolesOf({ role, child, to }) {
  return [role, child, to].filter((name) => typeof name === "string").map(roleName);
}

function asText(value) {
  return typeof value === "string" ? value : JSON.stringify(value);
}

function sizeHint(events) {
  const steps = events.at(-1).step + 1;
  const size = count(steps, "step");
  if (events.length === steps) return size;
  return `${size}, of which ${steps - events.length} in the middle were not stored`;
}

/** Scrolls the list, and not the page, so that the buttons stay under the pointer. */
function scrollToChosen() {
  const list = document.getElementById("event-list");
  if (!list) return;
  const row = list.querySelector('[aria-selected="true"]');
  const leastScroll = row.offsetTop + row.offsetHeight - list.clientHeight;
  list.scrollTop = Math.min(Math.max(list.scrollTop, leastScroll), row.offsetTop);
}

function eventRow(event, isChosen, onclick) {
  const attributes = {
    key: event.step,
    id: `event-${event.step}`,
    role: "option",
    "aria-selected": String(isChosen),
    onclick,
  };
  return h(
    event.broke ? "div.event.broken" : "div.event",
    attributes,
    h("span.label", event.step),
    h("b", roleName(event.role)),
    h("span.summary", KINDS[event.kind].summary(event)),
    outcomeChip(event),
    event.broke && h("span.chip.broken", "broken"),
  );
}

function outcomeChip({ verdict, error, stale }) {
  if (verdict && verdict !== "allowed") return h("span.chip.odd", verdict);
  if (error) return h("span.chip.odd", "error");
  if (stale?.length > 0) return h("span.chip.odd", "refused");
  return null;
}

function eventDetails(event) {
  const title = `Step ${event.step}: ${event.kind.replace("_", " ")}`;
  const entries = [["Role", roleName(event.role)]];
  if (typeof event.to === "string") entries.push(["To", roleName(event.to)]);
  if (event.call !== null) entries.push(["Model call", event.call]);
  for (const [name, label] of Object.entries(KINDS[event.kind].fields)) {
    const value = event[name];
    const text = Array.isArray(value) ? value.join(", ") : asText(value);
    if (value !== null && text !== "") entries.push([label, text]);
  }
  const terms = entries.map(([label, text]) => [h("dt", label), h("dd", text)]);
  return h(
    "div.event-details",
    { "aria-live": "polite" },
    h("h3", title),
    event.broke && h("p.bad", `The first step that broke ${event.broke.join(", ")}.`),
    h("dl.columns", terms),
  );
}
