// The bytes of a file. A user or a model wrote them, so they only ever become text, a plain picture or a download.

import { bytesOf, read } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, size } from "../core/format.js";
import { remote } from "../core/remote.js";
import { diff } from "./diff.js";

const MAX_TEXT_BYTES = 100_000;
const MAX_PICTURE_BYTES = 2_000_000;
const MAX_DIFF_LINES = 500;
const PIECE_BYTES = 4_000_000;
const SAVING_MS = 60_000;
const PICTURE = /^image\/(png|jpeg|gif|webp)$/;

const faint = (text) => h("p.faint", text);

/** Of the version that this `file_written` made. Its `text` is absent if it is not text. */
function readStart(sessionId, { path, seq, mimeType, size: bytes }) {
  return remote(`file:${sessionId}:${seq}`, async () => {
    const isPicture = PICTURE.test(mimeType) && bytes <= MAX_PICTURE_BYTES;
    const { data } = await read(sessionId, "read_file", { path, seq, length: isPicture ? bytes : MAX_TEXT_BYTES });
    if (isPicture) return { picture: `data:${mimeType};base64,${data}` };
    const text = new TextDecoder().decode(bytesOf(data));
    return { text: text.includes("\0") ? undefined : text, isCut: bytes > MAX_TEXT_BYTES };
  });
}

export function preview(sessionId, version) {
  const { value, error } = readStart(sessionId, version);
  if (!value) return error ? h("p.problem", error.message) : faint("Loading…");
  if (value.picture) return h("img.content", { src: value.picture, alt: version.path });
  if (value.text === undefined) return faint("This file has no preview. Download it to read it.");
  return [h("pre.content", value.text), value.isCut && faint(`This is its first ${size(MAX_TEXT_BYTES)}.`)];
}

/** By the content of the later version, since the page is drawn far more often than a file changes. */
const diffs = new WeakMap();

/** Nothing unless both versions are text. */
export function changes(sessionId, earlier, later) {
  const [before, after] = [earlier, later].map((version) => readStart(sessionId, version).value);
  if (before?.text === undefined || after?.text === undefined) return undefined;
  const heading = h("h3", `Changes since #${earlier.seq}`);
  if (before.isCut || after.isCut) return [heading, faint("The file is too large to compare here.")];
  if (before.text === after.text) return [heading, faint("No line differs.")];
  if (!diffs.has(after)) diffs.set(after, diff(before.text, after.text));
  const lines = diffs.get(after);
  const line = ({ mark, text }) =>
    h({ "+": "ins", "-": "del" }[mark] ?? "span", `${mark} ${text.replace(/\r?\n/, "")}`);
  return [
    heading,
    h("pre.diff", lines.slice(0, MAX_DIFF_LINES).map(line)),
    lines.length > MAX_DIFF_LINES && faint(`And ${count(lines.length - MAX_DIFF_LINES, "more line")}.`),
  ];
}

/** It is read by commands, since a link would have to carry the token. */
export async function download(sessionId, path, seq) {
  const pieces = [];
  for (let offset = 0, total = 1; offset < total; offset += PIECE_BYTES) {
    const piece = await read(sessionId, "read_file", { path, seq, offset, length: PIECE_BYTES });
    pieces.push(bytesOf(piece.data));
    total = piece.size;
  }
  const href = URL.createObjectURL(new Blob(pieces, { type: "application/octet-stream" }));
  h("a", { href, download: path.split("/").at(-1) }).click();
  setTimeout(() => URL.revokeObjectURL(href), SAVING_MS);
}
