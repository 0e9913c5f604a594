// What the buttons and forms do. Each is given its control, and the session that is open.

import { link } from "./core/address.js";
import { isMeant } from "./core/aim.js";
import { createSession, listAgents, setToken, write } from "./core/api.js";
import { byId, h, render } from "./core/dom.js";
import { redraw } from "./core/frame.js";
import { askForToken, toast } from "./core/notices.js";
import { noteWrite } from "./core/remote.js";
import { listings } from "./desk/listing.js";
import { CARD_BUTTONS } from "./session/cards.js";
import { sendDraft } from "./session/composer.js";
import { QUEUE_BUTTONS } from "./session/queue.js";
import { showRequest } from "./session/request.js";

const MOVED = "Nothing was done, because that button had moved under the pointer. Check it, and press it again.";

function goTo({ sessionId }) {
  location.hash = link(sessionId);
}

/** One that returns `{focus}` moves the focus to the field of that draft. */
const BUTTONS = {
  ...CARD_BUTTONS,
  ...QUEUE_BUTTONS,
  async new() {
    const option = ({ name, online }) =>
      h("option", { value: name, selected: name === "default" }, name, !online && " (no worker)");
    render(byId("new-form").elements.agent, (await listAgents()).map(option));
    byId("new-dialog").showModal();
  },
  fork: async ({ value }, { sessionId }) => goTo(await write(sessionId, "fork", { seq: Number(value) })),
  abort: (_, { sessionId, watch }) => write(sessionId, "abort", { runId: watch.state.runId }),
  restore: (_, { sessionId }) => write(sessionId, "restore_withheld"),
  retry(control) {
    // The id is that of this point of the log, so a reply that was lost cannot stand for the retry of a later failure.
    const { session, seq } = control.closest("[data-session]").dataset;
    return write(session, "retry", { requestId: `inspector-retry-${seq}` });
  },
  unschedule: ({ value }, { sessionId }) => write(sessionId, "unschedule", { timerId: value }),
  request: ({ value, dataset }, { sessionId }) => showRequest(sessionId, Number(value), dataset.hash),
  earlier: (_, open) => open.showEarlier(),
  next: ({ value }) => listings[value].turn(true),
  previous: ({ value }) => listings[value].turn(false),
  token: () => askForToken(),
  dismiss: (control) => control.closest("dialog").close(),
};

const acting = new WeakSet();

/** A second press meanwhile does nothing, and a refusal is shown. */
async function act(control, action) {
  if (acting.has(control)) return;
  acting.add(control);
  toast();
  const [{ value, reason: error }] = await Promise.allSettled([(async () => action())()]);
  acting.delete(control);
  if (error?.needsToken) askForToken(error);
  else if (error) toast(error.message);
  noteWrite();
  redraw();
  if (value?.focus)
    requestAnimationFrame(() => document.querySelector(`[data-draft="${CSS.escape(value.focus)}"]`)?.focus());
}

export function listen({ openSession, onToken }) {
  document.addEventListener("click", (click) => {
    const control = click.target.closest("[data-action]");
    if (!control) return;
    if (isMeant(click, control)) act(control, () => BUTTONS[control.dataset.action](control, openSession()));
    else toast(MOVED);
  });

  onSubmit("composer", (_, submitter) => sendDraft(openSession().sessionId, submitter.value));

  onSubmit("new-form", async (fields) => {
    byId("new-dialog").close();
    goTo(await createSession(Object.fromEntries(Object.entries(fields).filter(([, value]) => value))));
    byId("new-form").reset();
  });

  onSubmit("token-form", ({ token }) => {
    setToken(token.trim());
    byId("token-form").reset();
    byId("token-dialog").close();
    return onToken();
  });
}

function onSubmit(id, submit) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    act(byId(id), () => submit(Object.fromEntries(new FormData(byId(id))), event.submitter));
  };
}
