// Views are functions from data to fresh nodes. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter(Boolean);

const asNode = (child) => (child instanceof Node ? child : new Text(child));

const keyOf = (node) => node.dataset?.key;

/** `h("a.link", {href}, "text")`. The attributes are optional, and falsy children are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== false) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

/**
 * Give `parent` these children, changing as little as possible, so that focus, selection and scrolling survive.
 * A node with a `data-key` stays the same node while its key is wanted, and is never reused for another.
 */
export function render(parent, ...children) {
  const wanted = present(children).map(asNode);
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const node of [...parent.children].filter(keyOf)) {
    if (keys.has(keyOf(node))) keyed.set(keyOf(node), node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const node of wanted) {
    const old = keyOf(node) ? keyed.get(keyOf(node)) : next && !keyOf(next) && next;
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old || node, next);
    if (old) patch(old, node);
  }
  while (next) {
    const extra = next;
    next = next.nextSibling;
    extra.remove();
  }
}

export function patch(node, wanted) {
  if (node.nodeName !== wanted.nodeName) {
    node.replaceWith(wanted);
  } else if (node instanceof Text) {
    if (!wanted.data.startsWith(node.data)) node.data = wanted.data;
    else if (wanted.length > node.length) node.appendData(wanted.data.slice(node.length));
  } else {
    for (const name of node.getAttributeNames()) {
      if (name !== "open" && !wanted.hasAttribute(name)) node.removeAttribute(name); // `open` is the reader's.
    }
    for (const { name, value } of wanted.attributes) {
      if (name !== "open" && node.getAttribute(name) !== value) node.setAttribute(name, value);
    }
    render(node, [...wanted.childNodes]);
  }
}

/** A button for one of the `BUTTONS` of actions.js. Its key keeps it from turning into another under the pointer. */
export const button = (selector, action, label, attributes = {}) =>
  h(selector, { type: "button", "data-action": action, "data-key": action, ...attributes }, label);
