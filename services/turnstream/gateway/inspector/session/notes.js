// The events that show in a conversation as one line.

import { costOf, count, dateAndTime, duration, joined, rating, size } from "../core/format.js";
import { stringify } from "../core/json.js";

const retry = ({ attempt, maxAttempts, delayMs }) => `${attempt} of ${maxAttempts} after ${duration(delayMs)}`;

const summaryCost = (usage) => usage && joined(`the summary took ${count(usage.totalTokens, "token")}`, costOf(usage));

/** Each gives a `text` and perhaps a `tone`, with a `point` or a `file` to go to, or a `body` to unfold. */
const NOTES = {
  auto_retry_start: (event) => ({ tone: "warn", text: `Retry ${retry(event)}`, body: event.errorMessage }),
  summarization_retry_scheduled: (event) => ({
    tone: "warn",
    text: `Summary retry ${retry(event)}`,
    body: event.errorMessage,
  }),
  compaction_start: ({ reason }) => ({ text: `Compaction began (${reason})` }),
  compaction_end({ result, errorMessage, aborted }) {
    if (!result && !errorMessage && !aborted) return { text: "Compacted" }; // The token's view hides the rest.
    if (!result) return { tone: "bad", text: "Compaction did not finish", body: errorMessage };
    const { tokensBefore, usage, summary } = result;
    return { text: joined(`Compacted from ${count(tokensBefore, "token")}`, summaryCost(usage)), body: summary };
  },
  input_finished({ outcome, errorMessage, errorCode }) {
    if (outcome === "failed") return { tone: "bad", text: `Failed: ${errorMessage ?? errorCode}` };
    const isPlain = ["completed", "aborted", "cleared"].includes(outcome);
    return !isPlain && { tone: "warn", text: `Outcome: ${outcome}`, body: errorMessage };
  },
  output_refused: ({ errorMessage }) => ({ tone: "warn", text: "The output was not valid", body: errorMessage }),
  run_retried: () => ({ text: "The failed run is retried" }),
  session_forked: ({ parent }) => ({ text: "Forked from", point: parent }),
  session_imported: ({ source }) => ({ text: `Imported from ${source.sessionId}` }),
  session_rewound: ({ toSeq, summary, usage }) => ({
    text: joined(`Rewound to #${toSeq}`, summaryCost(usage)),
    body: summary,
  }),
  redacted: ({ actor, reason }) => ({ tone: "warn", text: actor ? `Redacted by ${actor}` : "Redacted", body: reason }),
  rewind_failed: ({ errorMessage }) => ({ tone: "bad", text: "The rewind did not finish", body: errorMessage }),
  context_withheld({ seqs, model, what, errorMessage }) {
    const places = seqs.map((seq) => `#${seq}`).join(", ");
    return { tone: "warn", text: `Withheld from ${model}: the ${what} at ${places}`, body: errorMessage };
  },
  withheld_restored: () => ({ text: "What was withheld is sent again" }),
  timer_set: ({ timerId, dueAt, message }) => ({
    text: `Timer ${timerId} set for ${dateAndTime(dueAt)}`,
    body: message,
  }),
  chain_slowed: ({ until }) => ({
    tone: "warn",
    text: `Runs keep starting runs, so the next one waits until ${dateAndTime(until)}`,
  }),
  timer_fired: ({ timerId }) => ({ text: `Timer ${timerId} fired` }),
  timer_cancelled: ({ timerId, reason }) => ({ text: `Timer ${timerId} cancelled (${reason})` }),
  run_resumed: () => ({ tone: "warn", text: "Another worker took over" }),
  run_suspended: ({ agent }) => ({ tone: "warn", text: `Waiting for the guest ${agent}` }),
  model_changed: ({ model }) => ({ text: `Model: ${model ?? "the agent's"}` }),
  thinking_level_changed: ({ level }) => ({ text: `Thinking: ${level}` }),
  agent_changed: ({ agent }) => ({ text: `Agent: ${agent}` }),
  instructions_changed: ({ instructions }) => ({
    text: `Instructions ${instructions ? "set" : "cleared"}`,
    body: instructions,
  }),
  metadata_changed: ({ metadata }) => ({ text: "Metadata changed", body: stringify(metadata, 2) }),
  file_written: ({ path, size: bytes }) => ({ text: `Wrote ${size(bytes)} to`, file: path }),
  file_deleted: ({ path }) => ({ text: "Deleted", file: path }),
  memory_shown: ({ text }) => ({ text: "The model was shown its memory", body: text }),
  answer_rated: (event) => event.comment && { text: `${rating(event)}, with a comment`, body: event.comment },
  session_closed: () => ({ text: "Closed" }),
};

const WITHOUT_NOTE = `agent_start agent_end agent_settled turn_start turn_end message_start message_end message_added
  tool_execution_start tool_execution_end approval_requested approval_resolved wait_started wait_ended bash_started
  bash_finished input_accepted input_edited queue_update entry_appended auto_retry_end
  summarization_retry_attempt_start summarization_retry_finished rewind_started session_created session_info_changed
  session_deleted message_imported hidden`.split(/\s+/);

/** The types of logged events. Any other is newer than this page. */
export const EVENT_TYPES = new Set([...Object.keys(NOTES), ...WITHOUT_NOTE]);

export function noteFor(event) {
  if (EVENT_TYPES.has(event.type)) return NOTES[event.type]?.(event);
  return event.seq && unknownNote(event.type, event);
}

/** Something newer than this page shows by its name, and unfolds to its JSON. */
export const unknownNote = (name, value) => ({ text: name, body: stringify(value, 2) });
