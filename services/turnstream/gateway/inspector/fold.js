// From events to the items of a conversation. The events may begin anywhere in a log.

import { count, duration } from "./dom.js";

/** The logged events that get no note. Any other that `noteFor` lacks is newer than this page. */
const OTHER_KNOWN_EVENTS = new Set(
  `agent_start agent_end agent_settled turn_start turn_end message_start message_end message_added
  tool_execution_start tool_execution_end approval_requested approval_resolved bash_started bash_finished
  input_accepted queue_update entry_appended auto_retry_end summarization_retry_attempt_start
  summarization_retry_finished rewind_started session_created session_info_changed session_deleted`.split(/\s+/),
);

export class Conversation {
  /** Each has a `kind`, the `seq` that began it, and a `version`, which is the same in any fold of the same log. */
  items = [];
  #version;
  #rewinds = [];
  #answer;
  #shell;
  #run = {};

  constructor(events = []) {
    for (const event of events) this.apply(event);
  }

  apply(event) {
    this.#version = event.seq ?? Symbol("live");
    const note = noteFor(event);
    if (note) this.#add("note", event, note);
    switch (event.type) {
      case "input_accepted":
        if (event.queue) break;
        this.#run = { began: event.time, prompt: this.#add("user", event, { message: event.message }) };
        break;
      case "message_start":
        if (event.message.role === "assistant") this.#beginAnswer(event);
        break;
      case "message_end":
        this.#endMessage(event);
        break;
      case "message_partial":
      case "message_update":
        if (event.after === this.#answer?.seq && this.#answer.message.stopReason === "pending") {
          stream(this.#touch(this.#answer), event);
        }
        break;
      case "tool_execution_start":
      case "tool_execution_update":
      case "tool_execution_end":
      case "approval_requested":
      case "approval_resolved":
        if (this.#answer) track(this.#touch(this.#answer).calls, event);
        break;
      case "bash_started":
        this.#shell = this.#add("shell", event, { command: event.command, output: "" });
        break;
      case "bash_execution_update":
        if (this.#shell && !this.#shell.finished) this.#touch(this.#shell).output += event.delta;
        break;
      case "bash_finished":
        Object.assign(this.#touch(this.#shell ?? this.#add("shell", event)), event.message, { finished: true });
        break;
      case "session_rewound":
        this.#rewind(event);
        break;
      case "agent_settled":
        this.#add("settled", event, { event, elapsedMs: event.time - this.#run.began, tokens: this.#run.tokens });
        this.#run = {};
        break;
      case "message_added":
        if (event.message.role !== "bashExecution") this.#endMessage(event);
    }
  }

  #add(kind, { seq }, fields) {
    const item = { kind, seq, version: seq, ...fields };
    this.items.push(item);
    return item;
  }

  #touch(item) {
    item.version = this.#version;
    return item;
  }

  #beginAnswer(event) {
    const last = this.items.at(-1);
    const continues = last?.kind === "answer" && last.message.agent === event.message.agent;
    const message = { ...event.message, content: [] }; // A copy, since deltas change it.
    this.#answer = this.#add("answer", event, { message, continues, nextIndex: 0, calls: new Map() });
  }

  #endMessage(event) {
    const { message } = event;
    if (message.role === "assistant") {
      if (!this.#answer) this.#beginAnswer(event);
      this.#touch(this.#answer).message = message;
      this.#run.tokens = (this.#run.tokens ?? 0) + message.usage.totalTokens;
    } else if (message.role === "user") {
      // A prompt shows from when it is accepted. A hook may have changed it since.
      const { prompt } = this.#run;
      if (prompt?.message.inputId === message.inputId) this.#touch(prompt).message = message;
      else this.#add("user", event, { message });
    } else if (message.role !== "toolResult") {
      this.#add("note", event, unknownNote(message.role, message));
    }
  }

  /** A later rewind can go back into a branch that an earlier one left, so all are worked out again. */
  #rewind(event) {
    this.#rewinds.unshift(event);
    const abandoned = [];
    let point = event.seq;
    for (const { seq, toSeq } of this.#rewinds) {
      if (seq > point) continue;
      abandoned.push([toSeq, seq]);
      point = toSeq;
    }
    for (const item of this.items) {
      this.#touch(item).leftBehind = abandoned.some(([from, to]) => from < item.seq && item.seq < to);
    }
  }
}

/** After a lost delta the text stands still, until a `message_partial` or the `message_end` brings it whole. */
function stream(answer, event) {
  if (event.type === "message_partial") {
    const { content, nextIndex, openArguments } = event.message;
    if (openArguments !== undefined) content.at(-1).written = openArguments;
    answer.message.content = content;
    answer.nextIndex = nextIndex;
    return;
  }
  if (event.index !== answer.nextIndex) return;
  answer.nextIndex += 1;
  const { type, contentIndex, delta = "", id, toolName } = event.assistantMessageEvent;
  const [, kind = type, step] = type.match(/^(.*)_(start|delta|end)$/) ?? [];
  const isCall = kind === "toolcall";
  const block = (answer.message.content[contentIndex] ??= { type: isCall ? "toolCall" : kind, id, name: toolName });
  const field = isCall ? "written" : kind;
  if (step) block[field] = (block[field] ?? "") + delta;
}

function track(calls, event) {
  if (event.type === "tool_execution_start") {
    const call = { name: event.toolName, args: event.args, nested: [] };
    calls.set(event.toolCallId, call);
    calls.get(event.parentToolCallId)?.nested.push(call);
  } else if (event.type === "approval_resolved") {
    const call = [...calls.values()].find(({ approval }) => approval?.approvalId === event.approvalId);
    if (call) call.approval = event;
  } else if (calls.has(event.toolCallId)) {
    const field = { tool_execution_update: "progress", tool_execution_end: "end", approval_requested: "approval" };
    calls.get(event.toolCallId)[field[event.type]] = event;
  }
}

/** The events that show as one line, with a `point` to go to, or a `body` and an `action` to unfold. */
function noteFor(event) {
  const retry = () => `${event.attempt} of ${event.maxAttempts} after ${duration(event.delayMs)}`;
  switch (event.type) {
    case "auto_retry_start":
      return { tone: "warn", text: `Retry ${retry()}` };
    case "summarization_retry_scheduled":
      return { tone: "warn", text: `Summary retry ${retry()}`, body: event.errorMessage };
    case "compaction_start":
      return { text: `Compaction began (${event.reason})` };
    case "compaction_end":
      if (!event.result) return { tone: "bad", text: "Compaction did not finish", body: event.errorMessage };
      return { text: `Compacted from ${count(event.result.tokensBefore, "token")}`, body: event.result.summary };
    case "input_finished":
      if (["completed", "aborted", "cleared"].includes(event.outcome)) return;
      if (event.outcome === "failed") return { tone: "bad", text: `Failed: ${event.errorMessage}` };
      return { tone: "warn", text: `Outcome: ${event.outcome}`, body: event.errorMessage };
    case "session_forked":
      return { text: "Forked from", point: event.parent };
    case "session_imported":
      return { text: `Imported from ${event.source.sessionId}` };
    case "session_rewound":
      return { text: `Rewound to #${event.toSeq}`, body: event.summary };
    case "rewind_failed":
      return { tone: "bad", text: "The rewind did not finish", body: event.errorMessage };
    case "context_withheld": {
      const places = event.seqs.map((seq) => `#${seq}`).join(", ");
      const text = `Withheld from ${event.model}: the ${event.what} at ${places}`;
      return { tone: "warn", text, body: event.errorMessage, action: { name: "restore", label: "Send it again" } };
    }
    case "withheld_restored":
      return { text: "What was withheld is sent again" };
    case "run_resumed":
      return { tone: "warn", text: "Another worker took over" };
    case "run_suspended":
      return { tone: "warn", text: `Waiting for the guest ${event.agent}` };
    case "model_changed":
      return { text: `Model: ${event.model ?? "the agent's"}` };
    case "thinking_level_changed":
      return { text: `Thinking: ${event.level}` };
    case "session_closed":
      return { text: "Closed" };
    default:
      return event.seq && !OTHER_KNOWN_EVENTS.has(event.type) && unknownNote(event.type, event);
  }
}

/** Something newer than this page shows by its name, and unfolds to its JSON. */
const unknownNote = (name, value) => ({ text: name, body: JSON.stringify(value, null, 2) });
