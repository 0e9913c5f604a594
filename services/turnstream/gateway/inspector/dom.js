// Views are functions from data to fresh nodes. Strings only ever become text nodes.

const MAX_TEXT_CHARS = 200_000;
const MAX_JSON_STRING_CHARS = 2_000;
const MAX_MARKED_CHARS = 50_000;

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter(Boolean);

const asNode = (child) => (child instanceof Node ? child : new Text(child));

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

/** Give `parent` these children, changing as little as possible, so that focus, selection and scrolling survive. */
export function render(parent, ...children) {
  const wanted = present(children).map(asNode);
  const existing = [...parent.childNodes];
  wanted.forEach((node, at) => (existing[at] ? patch(existing[at], node) : parent.append(node)));
  for (const extra of existing.slice(wanted.length)) extra.remove();
}

export function patch(node, wanted) {
  if (node.nodeName !== wanted.nodeName || node.dataset?.key !== wanted.dataset?.key) {
    node.replaceWith(wanted);
  } else if (node instanceof Text) {
    if (wanted.data.startsWith(node.data)) node.appendData(wanted.data.slice(node.length));
    else node.data = wanted.data;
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

/** A function that runs `draw` once before the next frame, however often it is called. */
export function perFrame(draw) {
  let frame = 0;
  return () => {
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      draw();
    });
  };
}

export const link = (sessionId, seq) => `#${new URLSearchParams({ session: sessionId, ...(seq && { seq }) })}`;

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const duration = (ms) => (ms < 1000 ? `${ms} ms` : `${(ms / 1000).toFixed(1)} s`);

export const clock = new Intl.DateTimeFormat([], { timeStyle: "medium" }).format;

export const dateAndTime = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium" }).format;

export const clip = (text, limit = MAX_TEXT_CHARS) =>
  text.length > limit ? `${text.slice(0, limit)}… [${count(text.length - limit, "more character")}]` : text;

export const textOf = (content) => content.map(({ type, text }) => (type === "text" ? text : "")).join("");

export function status({ status, closed, unreadable }) {
  const name = unreadable ? "unreadable" : closed ? "closed" : status;
  return h("span.status", { "data-status": name, title: unreadable }, name.replaceAll("_", " "));
}

/** Indented JSON with its keys marked. Unless it must be `whole`, long strings such as images are shortened. */
export function json(value, { whole = false } = {}) {
  const shorten = (_, item) => (typeof item === "string" ? clip(item, MAX_JSON_STRING_CHARS) : item);
  const text = whole ? JSON.stringify(value, null, 2) : clip(JSON.stringify(value, shorten, 2));
  if (text.length > MAX_MARKED_CHARS) return h("pre.json", text);
  const parts = text.split(/^( *"(?:[^"\\]|\\.)*":)/m);
  return h(
    "pre.json",
    parts.map((part, at) => (at % 2 ? h("span", part) : part)),
  );
}
