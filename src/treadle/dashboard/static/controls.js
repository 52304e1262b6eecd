// Form controls that each show and change one parameter of the address.
// A control's id is its parameter's name, so that the focus can return to it after a change.

import { isReport } from "api";
import { h } from "dom";
import { addressWith, currentRoute, navigate } from "route";

function labelled(label, control) {
  return h("label.field", h("span.label", label), control);
}

/** Returns a field for a number, unless the attributes give another type. */
export function input(label, name, attributes = {}) {
  function onchange({ target }) {
    // This waits a moment, by when a Tab has moved the focus on.
    setTimeout(() => navigate({ [name]: target.value.trim() }));
  }
  const value = currentRoute()[name];
  return labelled(label, h("input", { id: name, type: "number", value, onchange, ...attributes }));
}

/** Returns a menu. Each option is a value, or a pair of a value and its text. */
export function choice(label, name, options, chosen = currentRoute()[name] ?? "") {
  const items = options.map((option) => menuItem(option, chosen));
  if (chosen && !items.some((item) => item.value === chosen)) items.push(menuItem(chosen, chosen));
  const onchange = ({ target }) => navigate({ [name]: target.value });
  return labelled(label, h("select", { id: name, onchange }, items));
}

function menuItem(option, chosen) {
  const [value, text] = Array.isArray(option) ? option : [option, option];
  const item = h("option", text);
  item.value = value;
  item.selected = value === chosen;
  return item;
}

/** Returns a checkbox. Its parameter is in the address only while it is not at its default. */
export function toggle(label, name, { byDefault = false } = {}) {
  const route = currentRoute();
  let checked = byDefault;
  if (name in route) checked = route[name] === "true";
  function onchange({ target }) {
    if (target.checked === byDefault) navigate({ [name]: null });
    else navigate({ [name]: target.checked });
  }
  return h("label.check", h("input", { id: name, type: "checkbox", checked, onchange }), label);
}

export function stepRange() {
  return [
    input("From step", "first", { min: 0, placeholder: "first" }),
    input("To step", "last", { min: 0, placeholder: "last" }),
  ];
}

/** Returns the toolbar that narrows a view to some steps. A report has no server to do that. */
export function stepToolbar(route, hint) {
  if (isReport) return null;
  const controls = stepRange();
  if (route.first || route.last) {
    controls.push(h("a.button", { href: addressWith({ first: null, last: null }) }, "Whole run"));
  }
  return h("div.toolbar", controls, hint);
}
