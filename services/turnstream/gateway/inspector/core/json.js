// JSON that shows what a tool really gets: every digit of a number, and every character that is invisible.

import { h } from "./dom.js";
import { clip } from "./format.js";

const MAX_STRING_CHARS = 2_000;
const MAX_MARKED_CHARS = 50_000;
const INVISIBLE = /[\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\u007f-\u009f]/gu;

/** An integer that a JavaScript number would round is kept as its digits, which `JSON.stringify` writes back. */
export const parse = (text) => JSON.parse(text, /\d{16}/.test(text) ? keepDigits : undefined);

function keepDigits(_, value, context) {
  if (typeof value !== "number" || Math.abs(value) <= Number.MAX_SAFE_INTEGER) return value;
  return JSON.rawJSON?.(context.source) ?? "(a number that this browser is too old to show exactly)";
}

const escaped = (character) =>
  character
    .split("")
    .map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`)
    .join("");

export const stringify = (value, indent, replacer) =>
  JSON.stringify(value, replacer, indent).replace(INVISIBLE, escaped);

/** Indented, with its keys marked. Unless it must be `whole`, long strings such as images are shortened. */
export function json(value, { whole = false } = {}) {
  const shorten = (_, item) => (typeof item === "string" ? clip(item, MAX_STRING_CHARS) : item);
  const text = whole ? stringify(value, 2) : clip(stringify(value, 2, shorten));
  if (text.length > MAX_MARKED_CHARS) return h("pre.json", text);
  const parts = text.split(/^( *"(?:[^"\\]|\\.)*":)/m);
  return h(
    "pre.json",
    parts.map((part, at) => (at % 2 ? h("span", part) : part)),
  );
}
