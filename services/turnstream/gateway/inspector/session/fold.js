// From events to the items of a conversation. The events may begin anywhere in a log.

import { textOf } from "../core/format.js";
import { Runs } from "../log/runs.js";
import { noteFor, unknownNote } from "./notes.js";

export class Conversation {
  /**
   * Each has a `kind`, the `seq` that began it, the `messageSeqs` of the messages that it shows, and a `version`,
   * which is the same in any fold of the same log.
   */
  items = [];
  /** The messages of the queued inputs, by id. */
  queued = new Map();
  /** The latest event of each input, by id. */
  inputs = new Map();
  runs = new Runs();
  #version;
  #rewinds = [];
  #answer;
  #shell;
  /** By the id of each input that was answered, its run's `settled` item. */
  #settled = new Map();
  /** The ids of the inputs that this run has answered, and the ratings that came before its end. */
  #answered = { inputIds: [], ratings: new Map() };
  #prompt;

  constructor(events = []) {
    for (const event of events) this.apply(event);
  }

  apply(event) {
    this.#version = event.seq ?? Symbol("live");
    this.runs.apply(event);
    const note = noteFor(event);
    if (note) this.#add("note", event, note);
    switch (event.type) {
      case "input_accepted":
      case "input_edited":
        this.inputs.set(event.message.inputId, event);
        if (event.queue || event.type === "input_edited") this.queued.set(event.message.inputId, event.message);
        else this.#prompt = this.#add("user", event, { message: event.message });
        break;
      case "queue_update":
        for (const id of this.queued.keys()) if (!event.inputIds.includes(id)) this.queued.delete(id);
        break;
      case "input_finished":
        if (event.outcome === "completed") this.#answered.inputIds.push(...event.inputIds);
        if (event.outcome === "cleared") this.#noteDropped(event);
        if (event.output !== undefined) this.#add("output", event, { output: event.output });
        break;
      case "message_start":
        if (event.message.role === "assistant") this.#beginAnswer(event);
        break;
      case "message_end":
        this.#endMessage(event);
        break;
      case "message_imported":
        this.#import(event);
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
      case "wait_started":
      case "wait_ended":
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
        this.#settle(event);
        break;
      case "answer_rated":
        this.#rate(event);
        break;
      case "message_added":
        if (event.message.role !== "bashExecution") this.#endMessage(event);
    }
  }

  #add(kind, { seq }, fields) {
    const item = { kind, seq, version: seq, messageSeqs: [], ...fields };
    this.items.push(item);
    return item;
  }

  #touch(item) {
    item.version = this.#version;
    return item;
  }

  #settle(event) {
    const item = this.#add("settled", event, { run: this.runs.get(event.runId), ...this.#answered });
    for (const inputId of item.inputIds) this.#settled.set(inputId, item);
    this.#answered = { inputIds: [], ratings: new Map() };
  }

  /** It replaces that actor's earlier rating of the same answer. */
  #rate(event) {
    const { inputId, actor } = event;
    const item = this.#settled.get(inputId) ?? (this.#answered.inputIds.includes(inputId) && this.#answered);
    if (item) this.#touch(item).ratings.set(`${inputId}/${actor}`, event);
  }

  #noteDropped(event) {
    const texts = event.inputIds.map((id) => textOf(this.inputs.get(id)?.message.content ?? []));
    this.#add("note", event, { text: "Dropped from the queue", body: texts.filter(Boolean).join("\n\n") });
  }

  #beginAnswer(event) {
    const last = this.items.at(-1);
    const continues =
      last?.kind === "answer" && ["agent", "model"].every((key) => last.message[key] === event.message[key]);
    const message = { ...event.message, content: [] }; // A copy, since deltas change it.
    this.#answer = this.#add("answer", event, { message, firstAsked: message.model, continues, calls: new Map() });
  }

  #endMessage(event) {
    const { message } = event;
    let item = this.#answer;
    if (message.role === "assistant") {
      if (!item) this.#beginAnswer(event);
      item = Object.assign(this.#answer, { message });
    } else if (message.role === "user") {
      // A prompt shows from when it is accepted. A hook may have changed it since.
      const isShown = this.#prompt && this.#prompt.message.inputId === message.inputId;
      item = Object.assign(isShown ? this.#prompt : this.#add("user", event), { message });
      this.#prompt = undefined;
    } else if (message.role !== "toolResult") {
      item = this.#add("note", event, unknownNote(message.role, message));
    }
    if (item) this.#touch(item).messageSeqs.push(event.seq);
  }

  /** A history that came with the session has messages alone, and no events for its calls. */
  #import(event) {
    const { role, toolCallId, toolName: name, isError } = event.message;
    if (role === "assistant") this.#beginAnswer(event);
    if (role === "toolResult" && this.#answer) {
      const args = this.#answer.message.content.find(({ id }) => id === toolCallId)?.arguments;
      this.#answer.calls.set(toolCallId, { name, args, nested: [], end: { result: event.message, isError } });
    }
    this.#endMessage(event);
    if (role !== "toolResult") this.items.at(-1).isImported = true;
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

/** The gateway sends a delta only if it follows on from what this stream has had, which may begin with a partial. */
function stream(answer, event) {
  if (event.type === "message_partial") {
    const { content, openArguments } = event.message;
    if (openArguments !== undefined) content.at(-1).written = openArguments;
    answer.message.content = content;
    return;
  }
  const { type, contentIndex, delta = "", id, toolName } = event.assistantMessageEvent;
  const [, kind = type, step] = type.match(/^(.*)_(start|delta|end)$/) ?? [];
  const isCall = kind === "toolcall";
  const block = (answer.message.content[contentIndex] ??= { type: isCall ? "toolCall" : kind, id, name: toolName });
  const field = isCall ? "written" : kind;
  if (step) block[field] = (block[field] ?? "") + delta;
}

const CALL_FIELDS = {
  tool_execution_update: "progress",
  tool_execution_end: "end",
  approval_requested: "approval",
  wait_started: "wait",
};

function track(calls, event) {
  const { type, toolCallId, approvalId, waitId } = event;
  if (type === "tool_execution_start") {
    const call = { name: event.toolName, args: event.args, nested: [] };
    calls.set(toolCallId, call);
    calls.get(event.parentToolCallId)?.nested.push(call);
  } else if (event.childId && event.kind !== "agent") {
    // A sub-agent's own approval or question is shown in its parent as a card, and is no state of the parent's call.
  } else if (type === "approval_resolved") {
    const call = [...calls.values()].find(({ approval }) => approval?.approvalId === approvalId);
    if (call) call.approval = event;
  } else if (type === "wait_ended") {
    const call = [...calls.values()].find(({ wait }) => wait?.waitId === waitId);
    if (call) call.waitEnd = event;
  } else if (calls.has(toolCallId)) {
    calls.get(toolCallId)[CALL_FIELDS[type]] = event;
  }
}
