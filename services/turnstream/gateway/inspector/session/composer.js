// The field for prompts. Each session has a draft of its own, and a draft is sent once at most.

import { newRequestId, write } from "../core/api.js";
import { byId } from "../core/dom.js";
import { dropDraft, getDraft, setDraft } from "../core/drafts.js";
import { count } from "../core/format.js";
import { may } from "../core/grant.js";

const form = byId("composer");
const field = form.elements.message;

const textKey = (sessionId) => `message:${sessionId}`;

/** The `requestId` of a draft that was sent, and the buttons that were tried. Only a change of its text drops them. */
const attemptKey = (draftKey) => `attempt:${draftKey}`;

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

export async function sendDraft(sessionId, streamingBehavior) {
  const [key, message] = [textKey(sessionId), field.value];
  const [requestId, ...triedAs] = getDraft(attemptKey(key))?.split(" ") ?? [newRequestId()];
  setDraft(attemptKey(key), [requestId, ...new Set([...triedAs, streamingBehavior])].join(" "));
  try {
    // The run may end, or begin, while this is on its way. `streamingBehavior` is right either way.
    await write(sessionId, "prompt", { message, streamingBehavior, requestId });
  } catch (error) {
    const hasArrivedBefore = error.code === "conflict" && triedAs.some((other) => other !== streamingBehavior);
    if (!hasArrivedBefore) throw error;
  }
  dropDraft(attemptKey(key));
  const typed = getDraft(key) ?? "";
  const rest = typed.startsWith(message) ? typed.slice(message.length) : typed;
  if (rest) setDraft(key, rest);
  else dropDraft(key);
  if (field.dataset.draft !== key) return;
  field.value = rest;
  field.focus();
  byId("reader").scrollTop = 0;
}

field.oninput = () => dropDraft(attemptKey(field.dataset.draft));

field.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit(byId("send"));
};
