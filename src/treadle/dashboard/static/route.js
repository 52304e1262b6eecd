// All that the page shows is in its address, so that a link shows the same.

import { h } from "dom";

/** The view and its parameters. Only `with`, the runs to compare, can repeat. */
export function current() {
  const [view, query] = location.hash.slice(2).split("?");
  const parameters = new URLSearchParams(query);
  return { ...Object.fromEntries(parameters), with: parameters.getAll("with"), view: view || "overview" };
}

export const query = (parameters) =>
  new URLSearchParams(
    Object.entries(parameters).flatMap(([name, value]) =>
      [value].flat().filter((own) => own !== "" && own !== null && own !== undefined).map((own) => [name, own]),
    ),
  ).toString();

export const address = ({ view, ...parameters }) => `#/${view}?${query(parameters)}`;
export const changed = (changes) => address({ ...current(), ...changes });
export const go = (changes) => (location.hash = changed(changes));

const labelled = (label, control) => h("label.field", h("span.label", label), control);

/** Controls that are bound to a parameter. Their ids let the focus outlast a change. */
export function input(label, name, attributes = {}) {
  // After a moment, by when a Tab has moved the focus on.
  const onchange = ({ target }) => setTimeout(() => go({ [name]: target.value.trim() }));
  return labelled(label, h("input", { id: name, type: "number", value: current()[name], onchange, ...attributes }));
}

export function choice(label, name, options, chosen = current()[name] ?? "") {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  if (chosen && !pairs.some(([value]) => value === chosen)) pairs.push([chosen, chosen]);
  const items = pairs.map(([value, text]) => Object.assign(h("option", text), { value, selected: value === chosen }));
  return labelled(label, h("select", { id: name, onchange: ({ target }) => go({ [name]: target.value }) }, items));
}

export function toggle(label, name, byDefault = false) {
  const checked = name in current() ? current()[name] === "true" : byDefault;
  const onchange = ({ target }) => go({ [name]: target.checked === byDefault ? null : target.checked });
  return h("label.check", h("input", { id: name, type: "checkbox", checked, onchange }), label);
}

export const stepRange = () => [
  input("From step", "first", { min: 0, placeholder: "first" }),
  input("To step", "last", { min: 0, placeholder: "last" }),
];

export const wholeRun = ({ first, last }) =>
  (first || last) && h("a.button", { href: changed({ first: null, last: null }) }, "Whole run");
