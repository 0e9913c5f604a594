// Erasing a text, a message or a file for good, after a confirmation.

import { write } from "../core/api.js";
import { byId } from "../core/dom.js";
import { count } from "../core/format.js";
import { actor } from "../core/grant.js";

const [dialog, form] = [byId("redact-dialog"), byId("redact-form")];

/** It is fixed when the dialog opens, so that what is confirmed is what is erased. */
let target;

/** With neither a `seq` nor a `path`, it asks for a text. */
export function askToRedact(sessionId, { seq, path }) {
  target = { sessionId, seq: seq && Number(seq), path };
  const what = seq ? `The message at #${seq}` : path ? `Every version of ${path}` : "Every occurrence of this text";
  byId("redact-what").textContent = `${what} will be erased from ${sessionId}, its forks and its sub-agents.`;
  form.elements.text.disabled = form.elements.text.parentElement.hidden = Boolean(seq ?? path);
  byId("redact-outcome").textContent = "";
  byId("redact-fields").hidden = false;
  dialog.showModal();
}

export async function redact({ text, reason }) {
  const { sessionId, seq, path } = target;
  const body = { text, seq, path, reason: reason || undefined, actor: actor(), wait: true };
  const { sessions, kept } = await write(sessionId, "redact", body);
  const total = (part) => sessions.reduce((sum, one) => sum + one[part], 0);
  const amounts = `${count(total("events"), "event")} and ${count(total("files"), "file version")}`;
  byId("redact-outcome").textContent = [
    sessions.length ? `Erased from ${amounts}, in ${count(sessions.length, "session")}.` : "Nothing was found.",
    kept.length ? `It remains in what cannot be changed: ${kept.join(", ")}.` : "",
  ].join(" ");
  byId("redact-fields").hidden = true;
  byId("redact-close").focus();
}

dialog.onclose = () => form.reset(); // The text is a secret.
