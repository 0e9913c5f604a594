// Models' text as Markdown. The gateway parses it to a tree, so no HTML is ever read here. Until then it is plain.

import { parseMarkdown } from "../core/api.js";
import { h } from "../core/dom.js";
import { clip } from "../core/format.js";
import { redraw } from "../core/frame.js";

const MAX_CHARS = 50_000; // In one request, as in markdown.py.
const MAX_TEXTS = 200;
const MAX_KEPT = 500;
const PAUSE_MS = 100;
const RETRY_MS = 2_000;

const MAY_BE_MARKDOWN = /[*_`#|>~[\\]|<\w+[:@]|^\s*([-+=]|\d+[.)])|^( {4}|\t)/m;
const SAFE_LINK = /^(https?|mailto):/i;
const TAGS = new Set("p h1 h2 h3 h4 h5 h6 ul ol li blockquote pre code em strong s hr br thead tbody tr".split(" "));

/** By text. One that the gateway refused has `null`. */
const trees = new Map();
const wanted = new Set();
let isAsking = false;

export const mayBeMarkdown = (text) => MAY_BE_MARKDOWN.test(text);

/** While it has `data-pending`, it should be drawn again. */
export function markdown(text, isGrowing) {
  // Of a text that still grows, the finished paragraphs are parsed, and the rest follows them as it is.
  const finished = isGrowing ? text.slice(0, text.lastIndexOf("\n\n") + 1) : text;
  const needsParsing = finished.length <= MAX_CHARS && mayBeMarkdown(finished);
  const isPending = needsParsing && !trees.has(finished);
  if (isPending) ask(finished);
  const parsed = isPending ? longestParsedStart(finished) : finished;
  if (!trees.get(parsed)) return h("div.text", { "data-pending": isPending }, clip(text));
  const rest = text.slice(parsed.length).trimStart();
  return h(
    "div.text.markdown",
    { "data-pending": isPending },
    trees.get(parsed).map(nodeOf),
    rest && h("p.rest", rest),
  );
}

const longestParsedStart = (text) =>
  [...trees.keys()].reduce(
    (longest, one) => (one.length > longest.length && one.endsWith("\n") && text.startsWith(one) ? one : longest),
    "",
  );

async function ask(text) {
  wanted.add(text);
  if (isAsking) return;
  isAsking = true;
  await Promise.resolve(); // By then the whole frame has said what it wants.
  let room = MAX_CHARS;
  const texts = [...wanted].filter((one) => (room -= one.length) >= 0).slice(0, MAX_TEXTS);
  const [{ value, reason }] = await Promise.allSettled([parseMarkdown(texts)]);
  const mayPass = reason && !reason.isFinal;
  if (!mayPass) texts.forEach((one, at) => trees.set(one, value?.[at] ?? null));
  for (const old of [...trees.keys()].slice(0, -MAX_KEPT)) trees.delete(old);
  redraw();
  await new Promise((resolve) => setTimeout(resolve, mayPass ? RETRY_MS : PAUSE_MS));
  wanted.clear();
  isAsking = false;
  redraw();
}

function nodeOf(tree) {
  if (typeof tree === "string") return tree;
  const { tag, url, start, align, children = [] } = tree;
  const content = children.map(nodeOf);
  switch (tag) {
    case "a":
      return linkTo(url, content);
    case "img": // Loading it would tell its host what the model put in the address.
      return linkTo(url, ["Image: ", content.length ? content : url]);
    case "ol":
      return h("ol", { start }, content);
    case "th":
    case "td":
      return h(tag, { "data-align": align }, content);
    case "table":
      return h("div.wide", { tabindex: 0 }, h("table", content));
    default:
      return TAGS.has(tag) ? h(tag, content) : content;
  }
}

export const linkTo = (url, content) =>
  SAFE_LINK.test(url)
    ? h("a", { href: url, title: url, target: "_blank", rel: "noopener noreferrer" }, content)
    : [content, ` (${url})`];
