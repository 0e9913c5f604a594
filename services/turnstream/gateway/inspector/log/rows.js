// What the timeline can list: every event, those that match a text, or the runs.
// Each list has a `length`, a `summary`, the `rowAt` a position, and the `seqOf` a number that is typed.

import { count, dateAndTime, joined, money, number, textOf } from "../core/format.js";
import { EVENT_TYPES } from "../session/notes.js";

const GIST_CHARS = 80;

const FAMILIES = [
  ["message", /^(message|input_accepted|input_edited|queue)/],
  ["tool", /^(tool|bash|entry|file|memory)/],
  ["notice", /^(approval|wait|timer|auto_retry|summarization|compaction|run_|rewind|context_|withheld)/],
  ["run", /^(agent_settled|input_finished|answer_rated|session)/],
];

/** The scan for the text that is in the filter. */
let search;

export function allEvents(log) {
  return {
    length: log.head,
    summary: count(log.head, "event"),
    seqAt: (position) => position + 1,
    rowAt(position) {
      const event = log.at(position + 1);
      return event ? eventRow(event) : { seq: position + 1, mark: String(position + 1), label: "…" };
    },
    seqOf: (seq) => Math.min(seq, log.head),
  };
}

export function matchingEvents(log, text) {
  if (search?.log !== log || search.text !== text) {
    const rows = [];
    const take = (event) => {
      const row = eventRow(event);
      if (joined(row.label, row.gist).toLowerCase().includes(text)) rows.push(row);
    };
    // The service picks out the events of one type much faster than the page can look through them all.
    search = { log, text, rows, advance: log.scan(EVENT_TYPES.has(text) ? [text] : undefined, take) };
  }
  return listOf(search.rows, "event", search.advance() / log.head, (row) => row);
}

export function allRuns(log, text) {
  const { runs, reached } = log.runs();
  const matches = ({ outcome, version, gist }) => joined(outcome, version, gist).toLowerCase().includes(text);
  const list = listOf(text ? runs.settled.filter(matches) : runs.settled, "run", reached / log.head, runRow);
  return { ...list, seqOf: (typed) => (runs.settled[typed - 1] ?? (reached >= log.head && runs.settled.at(-1)))?.seq };
}

const listOf = (items, noun, share, rowOf) => ({
  length: items.length,
  summary: joined(count(items.length, noun), share < 1 && `${Math.floor(100 * share)}% read`),
  seqAt: (position) => items[position].seq,
  rowAt: (position) => rowOf(items[position]),
});

const runRow = ({ seq, number: mark, outcome, version, gist, usage, endedAt }) => ({
  seq,
  mark: String(mark),
  label: outcome,
  family: { failed: "failure", completed: "tool" }[outcome] ?? "notice",
  gist: joined(gist, version),
  figure: usage.cost === undefined ? number(usage.totalTokens) : money(usage.cost),
  title: joined(dateAndTime(endedAt), count(usage.totalTokens, "token")),
});

function eventRow(event) {
  const gist = gistOf(event); // In a type that is newer than this page, a familiar field may hold anything.
  return {
    seq: event.seq,
    mark: String(event.seq),
    label: event.type,
    family: hasFailed(event) ? "failure" : FAMILIES.find(([, types]) => types.test(event.type))?.[0],
    gist: typeof gist === "string" && gist.slice(0, GIST_CHARS),
    title: dateAndTime(event.time),
  };
}

const hasFailed = ({ isError, outcome, message }) => isError || outcome === "failed" || message?.stopReason === "error";

function gistOf(event) {
  const { message } = event;
  if (message?.role && event.type !== "turn_end") {
    const blocks = Array.isArray(message.content) ? message.content : [];
    return message.command ?? message.errorMessage ?? (textOf(blocks) || message.role);
  }
  const named = event.toolName ?? event.path ?? event.timerId ?? event.outcome ?? event.decision ?? event.command;
  const caused = event.entry?.customType ?? event.errorMessage ?? event.reason ?? event.comment;
  return named ?? caused ?? event.name ?? event.agent ?? event.level ?? event.model;
}
