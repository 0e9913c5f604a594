// The field for prompts. Each session has a draft of its own, and a draft is sent once at most.

import { newRequestId, write } from "../core/api.js";
import { button, byId, h } from "../core/dom.js";
import { dropDraft, getDraft, setDraft } from "../core/drafts.js";
import { count, textOf } from "../core/format.js";
import { redraw } from "../core/frame.js";
import { may } from "../core/grant.js";

const PREVIEW_CHARS = 200;

const form = byId("composer");
const field = form.elements.message;

const textKey = (sessionId) => `message:${sessionId}`;

/**
 * The sends that the log is not known to have. Each has its `message`, its `requestId`, the buttons that it was
 * `triedAs`, and the seq that it was sent `after`.
 */
const sendsOf = (sessionId) => JSON.parse(getDraft(`sends:${sessionId}`) ?? "[]");

function setSend(sessionId, requestId, send) {
  const others = sendsOf(sessionId).filter((one) => one.requestId !== requestId);
  setDraft(`sends:${sessionId}`, JSON.stringify(send ? [...others, send] : others));
}

const isPending = (sessionId, { requestId }) => sendsOf(sessionId).some((one) => one.requestId === requestId);

/** The `requestId` of each send whose reply is awaited. */
const underWay = new Set();

function setText(sessionId, text) {
  if (text) setDraft(textKey(sessionId), text);
  else dropDraft(textKey(sessionId));
  if (field.dataset.draft === textKey(sessionId)) field.value = text;
}

export function addToDraft(sessionId, text) {
  setText(sessionId, [getDraft(textKey(sessionId)), text].filter(Boolean).join("\n\n"));
  return { focus: textKey(sessionId) };
}

export function loadDraft(sessionId) {
  field.dataset.draft = textKey(sessionId);
  field.value = getDraft(textKey(sessionId)) ?? "";
}

export function drawComposer(state, isLive) {
  form.hidden = !isLive || !(may("prompt") || may("abort"));
  if (form.hidden) return;
  const { status, runId, inputIds, waits = [] } = state;
  // A message answers a sub-agent's question only if the run waits for that sub-agent.
  const isAwaited = (childId) => waits.some((wait) => wait.kind === "agent" && wait.childId === childId);
  const isAsked = waits.some(({ kind, childId }) => kind === "question" && (!childId || isAwaited(childId)));
  field.hidden = byId("send").hidden = byId("hint").hidden = !may("prompt");
  byId("abort").hidden = status === "idle" || !may("abort");
  byId("follow-up").hidden = status === "idle" || isAsked || !may("prompt");
  byId("send").textContent = runId && !isAsked ? "Steer" : "Send";
  field.placeholder = isAsked ? "Answer the question" : runId ? "Steer the run, or queue a follow-up" : "Send a prompt";
  const leftOver = !runId && inputIds.length;
  byId("hint").textContent = leftOver
    ? `${count(leftOver, "queued input")} will follow this prompt`
    : "Enter sends, Shift+Enter breaks the line";
}

export async function sendDraft(watch, streamingBehavior) {
  const { sessionId, state } = watch;
  const fresh = { message: field.value, requestId: newRequestId(), triedAs: [], after: state.seq };
  await deliver(
    sessionId,
    sendsOf(sessionId).find(({ message }) => message === field.value) ?? fresh,
    streamingBehavior,
  );
  if (field.dataset.draft !== textKey(sessionId)) return;
  field.focus();
  byId("reader").scrollTop = 0;
}

async function deliver(sessionId, send, streamingBehavior) {
  const { message, requestId, triedAs } = send;
  setSend(sessionId, requestId, { ...send, triedAs: [...new Set([...triedAs, streamingBehavior])] });
  underWay.add(requestId);
  redraw();
  try {
    // The run may end, or begin, while this is on its way. `streamingBehavior` is right either way.
    await write(sessionId, "prompt", { message, streamingBehavior, requestId });
  } catch (error) {
    const hasArrivedBefore = error.code === "conflict" && triedAs.some((other) => other !== streamingBehavior);
    if (!hasArrivedBefore && isPending(sessionId, send)) {
      if (error.isFinal && !triedAs.length) setSend(sessionId, requestId);
      throw error;
    }
  } finally {
    underWay.delete(requestId);
  }
  if (isPending(sessionId, send)) confirm(sessionId, send);
}

/** The log has it, so its text leaves the field. What was typed after it stays. */
function confirm(sessionId, { message, requestId }) {
  setSend(sessionId, requestId);
  const typed = getDraft(textKey(sessionId)) ?? "";
  if (typed.startsWith(message)) setText(sessionId, typed.slice(message.length));
}

export function pendingSends({ sessionId, conversation }) {
  const inDoubt = () => sendsOf(sessionId).filter(({ requestId }) => !underWay.has(requestId));
  for (const send of inDoubt()) {
    const isIt = ({ seq, message }) => seq > send.after && textOf(message.content) === send.message;
    if ([...conversation.inputs.values()].some(isIt)) confirm(sessionId, send);
  }
  const row = ({ requestId, message }) =>
    h(
      "li",
      { "data-key": requestId },
      h("b", "Pending"),
      h(
        "span.gist",
        h("span.preview", message.slice(0, PREVIEW_CHARS)),
        h("small.preview", underWay.has(requestId) ? "Sending…" : "No reply came. It may have arrived"),
      ),
      !underWay.has(requestId) && [
        button("button", "send-again", "Send again", { value: requestId }),
        button("button.quiet", "forget-send", "Dismiss", { value: requestId }),
      ],
    );
  const rows = sendsOf(sessionId).map(row);
  return rows.length && h("ul.sends", { "data-key": "sends", "aria-label": "Pending messages" }, rows);
}

export const COMPOSER_BUTTONS = {
  "send-again"({ value }, { sessionId }) {
    const send = sendsOf(sessionId).find(({ requestId }) => requestId === value);
    return send && deliver(sessionId, send, send.triedAs.at(-1));
  },
  "forget-send": ({ value }, { sessionId }) => setSend(sessionId, value),
};

field.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit(byId("send"));
};
