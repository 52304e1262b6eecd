// Builds elements. Text only ever becomes text nodes, so nothing that a model wrote is markup.

const STEERING = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** Spells out terminal escapes, and the marks that would turn text around. */
export const visible = (text) =>
  String(text)
    .replaceAll("\r\n", "\n")
    .replace(STEERING, (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);

const isShown = (value) => value !== null && value !== undefined && value !== false && value !== "";
const nodes = (children) =>
  children.flat(Infinity).filter(isShown).map((child) => (child instanceof Node ? child : visible(child)));

/** h("p.note", {title: "..."}, children), where the attributes are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  const fragment = document.createDocumentFragment();
  for (const node of nodes(children)) fragment.append(node);
  element.replaceChildren(fragment);
  return element;
}

/** A place that is built again only when its data changes, so that a live page keeps its focus and selection. */
export function region(selector, build) {
  const element = h(selector);
  let shown;
  element.show = (data) => {
    const text = JSON.stringify(data);
    if (text !== shown) fill(element, build(data));
    shown = text;
  };
  return element;
}

export const card = (title, hint, ...children) =>
  h("section.card", h("header", h("h2", title), hint && h("p.hint", hint)), children);

export const notice = (kind, ...children) => h(`div.notice.${kind}`, { role: "status" }, children);

export const problems = () => region("div.stack", (found) => found.map((text) => notice("warning", text)));

export const tile = (label, value, note) =>
  h("div.tile", h("span.label", label), h("strong", value), h("span.hint", note));

export const table = (headings, rows) =>
  h(
    "div.scrolling",
    { tabindex: 0, role: "group", "aria-label": "Table" },
    h(
      "table",
      h("thead", h("tr", headings.map((heading) => h("th", { scope: "col" }, heading)))),
      h("tbody", rows.map((cells) => h("tr", cells.map((cell) => h("td", cell))))),
    ),
  );
