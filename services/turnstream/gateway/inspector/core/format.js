// Numbers, times and states, in words.

import { h } from "./dom.js";

const MAX_TEXT_CHARS = 200_000;

const UNITS = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["min", 60_000],
];

const WAITS = { question: "has a question", result: "awaiting a job", client: "awaiting a client" };

export const number = new Intl.NumberFormat("en").format;

export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** Prices are in whatever currency the configuration's author meant, so a cost has no sign. */
export const money = new Intl.NumberFormat("en", {
  maximumFractionDigits: 2,
  maximumSignificantDigits: 3,
  roundingPriority: "morePrecision",
}).format;

export const clock = new Intl.DateTimeFormat([], { timeStyle: "medium" }).format;

export const dateAndTime = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium" }).format;

export const size = (bytes) => (bytes < 1000 ? count(bytes, "byte") : `${number(Math.ceil(bytes / 1000))} kB`);

export function duration(ms) {
  const [unit, unitMs] = UNITS.find(([, unitMs]) => ms >= unitMs) ?? ["s", 1000];
  return ms < 1000 ? `${ms} ms` : `${(ms / unitMs).toFixed(1)} ${unit}`;
}

/** How far a time is from now, either way. */
export function distance(time) {
  const ms = Math.abs(Date.now() - time);
  const [unit, unitMs] = UNITS.find(([, unitMs]) => ms >= unitMs) ?? [];
  return unit && `${Math.floor(ms / unitMs)} ${unit}`;
}

export const age = (time) => h("time", { title: dateAndTime(time) }, distance(time) ?? "now");

export const clip = (text, limit = MAX_TEXT_CHARS) =>
  text.length > limit ? `${text.slice(0, limit)}… [${count(text.length - limit, "more character")}]` : text;

export const joined = (...parts) => parts.filter(Boolean).join(" · ");

export const textOf = (content) => content.map(({ type, text }) => (type === "text" ? text : "")).join("");

export const rating = ({ score, actor }) => `Rated ${score > 0 ? "+" : ""}${score}${actor ? ` by ${actor}` : ""}`;

export const titleOf = ({ name, key, sessionId }) => name ?? key ?? sessionId;

export const costOf = ({ cost }) => cost !== undefined && `cost ${money(cost)}`;

export function tokenParts({ input, output, cacheRead, cacheWrite }) {
  const cached = cacheRead + cacheWrite;
  return `${number(input)} in, ${number(output)} out${cached ? `, ${number(cached)} cached` : ""}`;
}

/** Of a state, or of a listed session. A run that waits, or that failed, says so in place of its plain status. */
export function status({ status, closed, unreadable, waits, waitingFor, lastOutcome, failure }) {
  const kinds = waits?.map(({ kind }) => kind) ?? waitingFor ?? [];
  const wait = status === "running" && kinds.map((kind) => WAITS[kind]).find(Boolean);
  const failed = status === "idle" && (failure || lastOutcome === "failed") && "failed";
  const name = unreadable ? "unreadable" : closed ? "closed" : wait ? "awaiting" : failed || status;
  return h("span.status", { "data-status": name, title: unreadable }, wait || name.replaceAll("_", " "));
}
