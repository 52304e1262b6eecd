// Describes elements with `h`, and makes the page match a description with `patch`.
//
// An element that is described again is updated in place, and only where its description has
// changed. So it keeps the focus, the caret, half-typed text and a click that has begun.
// Text only ever becomes text nodes, so nothing that a model wrote is markup.

// These are terminal escapes, and the marks that would turn text around.
const CONTROL_CHARACTERS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
// These are set as properties. As attributes they would give only the first state, or only text.
const PROPERTIES = new Set(["value", "checked", "selected", "open", "muted", "chart"]);

// For each element, the attributes that it was last given, and its children by their keys.
const lastAttributes = new WeakMap();
const lastChildren = new WeakMap();

class Description {
  constructor(tag, attributes, children) {
    this.tag = tag;
    this.attributes = attributes;
    this.children = children;
  }
}

/**
 * Describes an element, as in `h("p.note", { title: "A title" }, "Some text")`.
 *
 * The attributes are optional, and one such as `onclick` is a listener. Children may be nested in
 * arrays. A child or an attribute that is null, undefined, false or empty is left out.
 * An item of a list that can change needs a `key`, by which it is told from the other items.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = { class: classes.join(" ") };
  const hasAttributes = children[0]?.constructor === Object;
  if (hasAttributes) Object.assign(attributes, children.shift());
  return new Description(tag, attributes, children);
}

/** Makes an element's children match their descriptions. Nodes that others added are left. */
export function patch(parent, children) {
  const earlier = lastChildren.get(parent) ?? new Map();
  const wanted = new Map(childrenByKey(children, ""));
  for (const [key, node] of earlier) {
    if (!wanted.has(key)) node.remove();
  }

  const nodes = new Map();
  let previous = null;
  for (const [key, child] of wanted) {
    const node = earlier.get(key) ?? createNode(child);
    updateNode(node, child);
    const inItsPlace = previous ? previous.nextSibling : parent.firstChild;
    if (node !== inItsPlace) parent.insertBefore(node, inItsPlace);
    nodes.set(key, node);
    previous = node;
  }
  lastChildren.set(parent, nodes);
}

/**
 * Yields each child with a key that is made of its place in the nested arrays, and its tag.
 *
 * A child that is left out still has a place. So a notice that appears does not make the controls
 * after it into other ones.
 */
function* childrenByKey(children, prefix) {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) {
      yield* childrenByKey(child, `${prefix}${index}/`);
    } else if (child instanceof Description) {
      const { key } = child.attributes;
      const place = key === undefined ? index : `key ${key}`;
      yield [`${prefix}${place} ${child.tag}`, child];
    } else if (isPresent(child)) {
      yield [`${prefix}${index}`, child];
    }
  }
}

function createNode(child) {
  if (child instanceof Description) return document.createElement(child.tag);
  return document.createTextNode("");
}

function updateNode(node, child) {
  if (child instanceof Description) {
    updateAttributes(node, child.attributes);
    patch(node, child.children);
    return;
  }
  const text = escapeControls(child);
  if (node.data !== text) node.data = text;
}

function updateAttributes(element, attributes) {
  const earlier = lastAttributes.get(element) ?? {};
  for (const name of Object.keys({ ...earlier, ...attributes })) {
    const hasChanged = attributes[name] !== earlier[name];
    if (hasChanged && name !== "key") setAttribute(element, name, attributes[name]);
  }
  lastAttributes.set(element, attributes);
}

function setAttribute(element, name, value) {
  if (name.startsWith("on")) element[name] = value ?? null;
  else if (PROPERTIES.has(name)) element[name] = value ?? "";
  else if (value === true) element.setAttribute(name, "");
  else if (isPresent(value)) element.setAttribute(name, value);
  else element.removeAttribute(name);
}

function isPresent(value) {
  return value !== null && value !== undefined && value !== false && value !== "";
}

export function escapeControls(text) {
  return String(text).replaceAll("\r\n", "\n").replace(CONTROL_CHARACTERS, unicodeEscape);
}

function unicodeEscape(character) {
  const digits = character.charCodeAt(0).toString(16).padStart(4, "0");
  return `\\u${digits}`;
}
