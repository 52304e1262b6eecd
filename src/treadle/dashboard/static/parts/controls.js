// Controls that each show and change a parameter of the address, which is also their id.

import { h } from "dom";
import { count } from "format";
import { focusWhenLoaded } from "place";
import { addressWith, amend, currentRoute, listWith, navigate } from "route";

// A list shows so many rows at first, and so many more each time that it is asked to.
export const PAGE_SIZE = 40;

/** Sets a parameter. Any list is then another one, so it starts again at its first page. */
function choose(name, value) {
  navigate({ [name]: value, shown: null, id: null });
}

function labelled(label, name, control) {
  return h("div.field", h("label.label", { for: name }, label), control);
}

/** Describes a field whose text counts once the user presses Enter or leaves it. */
export function input(label, name, attributes = {}) {
  const value = currentRoute()[name] ?? "";
  const onchange = ({ target }) => choose(name, target.value.trim());
  const field = { id: name, type: "text", autocomplete: "off", value, onchange, ...attributes };
  return labelled(label, name, h("input", field));
}

/**
 * Describes a menu. Each option is a value, or a pair of a value and its text.
 *
 * A value in the address that is no option is added as one, unless the view `ignoresOthers`.
 * A menu within an episode `keepsEpisode`, where any other leads to a list.
 */
export function choice(label, name, options, byDefault = "", behaviour = {}) {
  const { ignoresOthers = false, keepsEpisode = false } = behaviour;
  const texts = new Map();
  for (const option of options) {
    const [value, text] = Array.isArray(option) ? option : [option, option];
    texts.set(String(value), text);
  }
  let chosen = currentRoute()[name] ?? String(byDefault);
  if (ignoresOthers && !texts.has(chosen)) chosen = String(byDefault);
  if (!texts.has(chosen)) texts.set(chosen, chosen);
  const items = [...texts].map(([value, text]) =>
    h("option", { key: value, value, selected: value === chosen }, text),
  );
  function onchange({ target }) {
    if (keepsEpisode) amend({ [name]: target.value });
    else choose(name, target.value);
  }
  return labelled(label, name, h("select", { id: name, onchange }, items));
}

/** Describes a checkbox. Its parameter is in the address only while it is not at its default. */
export function toggle(label, name, { byDefault = false } = {}) {
  const route = currentRoute();
  const checked = name in route ? route[name] === "true" : byDefault;
  const onchange = ({ target }) =>
    choose(name, target.checked === byDefault ? null : target.checked);
  return h("label.check", h("input", { id: name, type: "checkbox", checked, onchange }), label);
}

/** Describes a row of links, of which one is chosen. Each option is a value and its text. */
export function segments(label, name, options, chosen) {
  const links = options.map(([value, text]) => {
    const attributes = {
      key: value,
      id: `${name}-${value}`,
      href: addressWith({ [name]: value, shown: null }),
      "aria-current": value === chosen && "true",
    };
    return h("a", attributes, text);
  });
  return h("nav.segments", { "aria-label": label }, links);
}

/** Describes a button. One that can do nothing stays, so that it keeps its place and the focus. */
export function button(text, action, { isEnabled = true, id } = {}) {
  const attributes = { id, onclick: isEnabled ? action : null };
  return h("button", { ...attributes, "aria-disabled": !isEnabled && "true" }, text);
}

/** Describes a button that takes some parameters out of the address. */
export function resetButton(text, names) {
  const route = currentRoute();
  const cleared = Object.fromEntries(names.map((name) => [name, null]));
  const isEnabled = names.some((name) => route[name]);
  return button(text, () => navigate({ ...cleared, shown: null }), { isEnabled });
}

export function stepRange() {
  return [
    input("From step", "first", { inputmode: "numeric", placeholder: "first" }),
    input("To step", "last", { inputmode: "numeric", placeholder: "last" }),
  ];
}

export function stepToolbar(hint) {
  const reset = resetButton("Whole run", ["first", "last"]);
  return h("div.toolbar", stepRange(), reset, h("span.hint.for-mouse", hint));
}

/** Describes a section that can be unfolded. Its content is described only while it is. */
export function fold(title, name, describeContent) {
  const isOpen = currentRoute().open.includes(name);
  function ontoggle({ target }) {
    const { open } = currentRoute();
    if (target.open !== open.includes(name)) amend({ open: listWith(open, name, target.open) });
  }
  const summary = h("summary", { id: `fold-${name}` }, title);
  return h("details.fold", { open: isOpen, ontoggle }, summary, isOpen && describeContent());
}

/** Returns how many rows of a list the address asks for. */
export function wantedRows(route) {
  return Math.max(PAGE_SIZE, Math.floor(Number(route.shown)) || 0);
}

/** Lengthens a list, and moves the focus to its first new row. Rows have a `data-place`. */
export function showMore(shownRows) {
  focusWhenLoaded(`[data-place="${shownRows}"]`);
  amend({ shown: shownRows + PAGE_SIZE });
}

/** Describes the end of a list whose length is known. */
export function listFoot(shownRows, allRows, { canShowMore }) {
  if (allRows === 0) return h("div.foot", "No row matches.");
  if (shownRows === allRows) return h("div.foot", `${count(allRows, "row")} in all.`);
  const more = canShowMore && button("Show more", () => showMore(shownRows));
  return h("div.foot", `${shownRows} of ${count(allRows, "row")}.`, more);
}
