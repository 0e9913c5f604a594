// The inputs that are queued, and what will become of each.

import { write, writeAnew } from "../core/api.js";
import { button, h } from "../core/dom.js";
import { draftField, draftsUnder, dropDraft, getDraft, setDraft } from "../core/drafts.js";
import { count, joined, textOf } from "../core/format.js";
import { actor, may, mayBrowse } from "../core/grant.js";
import { addToDraft } from "./composer.js";

const PREVIEW_CHARS = 200;
const MAX_ROWS = 50;

const FATES = {
  Steer: { inRun: "Joins at the next model call", idle: "Goes with the next prompt, just after it" },
  "Follow-up": { inRun: "Joins when the agent would stop", idle: "Runs once the next prompt is answered" },
};

const editKey = (sessionId, id) => `input:${sessionId}/${id}`;

const editField = (sessionId, id) =>
  draftField("textarea.field", editKey(sessionId, id), { "aria-label": "Queued text" });

/** Of an input that a run has taken, or that someone has dropped, while it was being edited. */
const lateEdit = (sessionId, id) =>
  h(
    "li",
    { "data-key": id, "data-input": id },
    h("span.problem", { role: "status" }, "This input has left the queue, so your edit was not saved."),
    editField(sessionId, id),
    button("button.quiet", "unedit-input", "Discard"),
    may("prompt") && button("button", "reuse-input", "Use as a new message"),
  );

/** The state shortens long texts, so only one whose whole message is among the loaded `messages` can be edited. */
export function queue({ sessionId, steering, followUp, inputIds, runId, status }, messages, isLive) {
  const inputs = [...steering.map((text) => ["Steer", text]), ...followUp.map((text) => ["Follow-up", text])];
  const late = isLive ? draftsUnder(editKey(sessionId, "")).filter((id) => !inputIds.includes(id)) : [];
  if (!inputs.length && !late.length) return undefined;

  function row([kind, text], at) {
    const id = inputIds[at];
    const isEditing = isLive && getDraft(editKey(sessionId, id)) !== undefined;
    const editor = () => [
      editField(sessionId, id),
      button("button.quiet", "unedit-input", "Cancel"),
      button("button", "save-input", "Save"),
    ];
    const summary = () => [
      h(
        "span.gist",
        h("span.preview", joined(...attachments(messages.get(id)), text.slice(0, PREVIEW_CHARS))),
        h("small.preview", FATES[kind][runId ? "inRun" : "idle"]),
      ),
      isLive && [
        status === "idle" &&
          may("run_input") &&
          button("button", "run-input", "Run", { title: "Start a run with this. The others follow it" }),
        messages.has(id) && may("edit_input") && button("button.quiet", "edit-input", "Edit"),
        may("clear_queue", "inputIds") && button("button.quiet", "drop-input", "Drop"),
      ],
    ];
    return h("li", { "data-key": id, "data-input": id }, h("b", kind), isEditing ? editor() : summary());
  }

  const waiting = count(inputs.length, "input");
  const heading = runId ? `${waiting} queued` : `${waiting} left in the queue. No run is in progress.`;
  const clear = isLive && may("clear_queue") && button("button.quiet", "clear", "Drop all");
  return h(
    "section.queues",
    { "data-key": "queues", "aria-label": "Queued inputs" },
    inputs.length && h("header", { "data-key": "heading" }, h("span.preview", heading), clear),
    h(
      "ul",
      { "data-key": "inputs" },
      late.map((id) => lateEdit(sessionId, id)),
      inputs.slice(0, MAX_ROWS).map(row),
    ),
  );
}

function attachments({ content = [], files = [] } = {}) {
  const images = content.filter(({ type }) => type === "image").length;
  return [...files.map(({ name }) => name), images && count(images, "image")];
}

const idOf = (control) => control.closest("[data-input]").dataset.input;

export const QUEUE_BUTTONS = {
  "run-input": (control, { sessionId }) => write(sessionId, "run_input", { inputId: idOf(control) }),
  "drop-input": (control, { sessionId }) => write(sessionId, "clear_queue", { inputIds: [idOf(control)] }),
  // Only those that are shown, and not one that someone else is queueing just now. A session token drops its own.
  clear: (_, { sessionId, watch }) =>
    writeAnew(sessionId, "clear_queue", mayBrowse() ? { inputIds: watch.state.inputIds } : {}),
  "edit-input"(control, { sessionId, watch }) {
    const id = idOf(control);
    setDraft(editKey(sessionId, id), textOf(watch.conversation.queued.get(id).content));
    return { focus: editKey(sessionId, id) };
  },
  "unedit-input": (control, { sessionId }) => dropDraft(editKey(sessionId, idOf(control))),
  async "save-input"(control, { sessionId }) {
    const key = editKey(sessionId, idOf(control));
    await write(sessionId, "edit_input", { inputId: idOf(control), message: getDraft(key), actor: actor() });
    dropDraft(key);
  },
  "reuse-input"(control, { sessionId }) {
    const key = editKey(sessionId, idOf(control));
    const text = getDraft(key);
    dropDraft(key);
    return addToDraft(sessionId, text);
  },
};
