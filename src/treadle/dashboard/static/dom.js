// Builds elements. Text only ever becomes text nodes, so nothing that a model wrote is markup.

// These are terminal escapes, and the marks that would turn text around.
const CONTROL_CHARACTERS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

export function escapeControls(text) {
  return String(text).replaceAll("\r\n", "\n").replace(CONTROL_CHARACTERS, unicodeEscape);
}

function unicodeEscape(character) {
  const digits = character.charCodeAt(0).toString(16).padStart(4, "0");
  return `\\u${digits}`;
}

function isPresent(value) {
  return value !== null && value !== undefined && value !== false && value !== "";
}

/**
 * Builds an element, as in `h("p.note", { title: "A title" }, "Some text")`.
 *
 * The attributes are optional, and one such as `onclick` is a listener. Children may be nested in
 * arrays. A child or an attribute that is null, undefined, false or empty is left out.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const hasAttributes = children[0]?.constructor === Object;
  if (hasAttributes) setAttributes(element, children.shift());
  return fill(element, children);
}

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (isPresent(value)) element.setAttribute(name, value);
  }
}

/** Replaces an element's children, and returns the element. */
export function fill(element, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) fragment.append(child);
    else if (isPresent(child)) fragment.append(escapeControls(child));
  }
  element.replaceChildren(fragment);
  return element;
}

/**
 * Returns an element whose `show(data)` fills it with `build(data)`.
 *
 * It is built again only when the data changes, so that a live page keeps its focus and selection.
 */
export function region(selector, build) {
  const element = h(selector);
  let shownJson;
  element.show = (data) => {
    const json = JSON.stringify(data);
    if (json !== shownJson) fill(element, build(data));
    shownJson = json;
  };
  return element;
}

export function card(title, hint, ...children) {
  const header = h("header", h("h2", title));
  if (hint) header.append(h("p.hint", hint));
  return h("section.card", header, children);
}

/** Returns a box whose kind is "warning" or "error". */
export function notice(kind, ...children) {
  return h(`div.notice.${kind}`, { role: "status" }, children);
}

/** Returns a region that shows a list of messages as warnings. */
export function problemList() {
  return region("div.stack", (messages) => messages.map((message) => notice("warning", message)));
}

export function tile(label, value, note) {
  return h("div.tile", h("span.label", label), h("strong", value), h("span.hint", note));
}

export function tableHead(headings) {
  const cells = headings.map((heading) => h("th", { scope: "col" }, heading));
  return h("thead", h("tr", cells));
}

/** Returns a table that scrolls sideways if it is too wide, also by keyboard. */
export function table(headings, rows) {
  const body = h("tbody", rows.map(tableRow));
  const attributes = { tabindex: 0, role: "group", "aria-label": "Table" };
  return h("div.scrolling", attributes, h("table", tableHead(headings), body));
}

function tableRow(values) {
  const cells = values.map((value) => h("td", value));
  return h("tr", cells);
}
