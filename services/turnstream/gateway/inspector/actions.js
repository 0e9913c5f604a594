// What the buttons and forms do. Each is given its control, and the session that is open.

import { link } from "./core/address.js";
import { isMeant } from "./core/aim.js";
import { createSession, forgetLastCreate, getGrant, listAgents, setToken, write, writeAnew } from "./core/api.js";
import { byId, h, render } from "./core/dom.js";
import { redraw } from "./core/frame.js";
import { actor } from "./core/grant.js";
import { askForToken, complain, toast } from "./core/notices.js";
import { noteWrite } from "./core/remote.js";
import { listings } from "./desk/listing.js";
import { TENANT_BUTTONS } from "./desk/tenant.js";
import { download } from "./files/content.js";
import { CARD_BUTTONS } from "./session/cards.js";
import { COMPOSER_BUTTONS, sendDraft } from "./session/composer.js";
import { QUEUE_BUTTONS } from "./session/queue.js";
import { askToRedact, redact } from "./session/redact.js";
import { showRequest } from "./session/request.js";

const MOVED = "Nothing was done, because that button had moved under the pointer. Check it, and press it again.";

function goTo({ sessionId }) {
  location.hash = link(sessionId);
}

/** Loading the page again leaves nothing of what the last token could read. */
function reloadAt(hash) {
  history.replaceState(null, "", hash);
  location.reload();
}

/** One that returns `{focus}` moves the focus to the field of that draft. */
const BUTTONS = {
  ...CARD_BUTTONS,
  ...COMPOSER_BUTTONS,
  ...QUEUE_BUTTONS,
  ...TENANT_BUTTONS,
  async new() {
    const option = ({ name, online }) =>
      h("option", { value: name, selected: name === "default" }, name, !online && " (no worker)");
    render(byId("new-form").elements.agent, (await listAgents()).map(option));
    forgetLastCreate();
    byId("new-dialog").showModal();
  },
  fork: async ({ value }, { sessionId }) => goTo(await write(sessionId, "fork", { seq: Number(value) })),
  abort: (_, { sessionId, watch }) => write(sessionId, "abort", { runId: watch.state.runId }),
  restore: (_, { sessionId }) => writeAnew(sessionId, "restore_withheld"),
  retry(control) {
    // The id is that of this point of the log, so a reply that was lost cannot stand for the retry of a later failure.
    const { session, seq } = control.closest("[data-session]").dataset;
    return write(session, "retry", { requestId: `inspector-retry-${seq}` });
  },
  unschedule: ({ value }, { sessionId }) => writeAnew(sessionId, "unschedule", { timerId: value }),
  request: ({ value, dataset }, { sessionId }) => showRequest(sessionId, Number(value), dataset.hash),
  rate: ({ value, dataset }, { sessionId }) =>
    writeAnew(sessionId, "rate", { inputId: dataset.input, score: Number(value), actor: actor() }),
  redact: ({ dataset }, { sessionId }) => askToRedact(sessionId, dataset),
  download: ({ value, dataset }, { sessionId }) => download(sessionId, value, Number(dataset.seq)),
  earlier: (_, open) => open.showEarlier(),
  exact: ({ value }, open) => open.toggleExact(value),
  next: ({ value }) => listings[value].turn(true),
  previous: ({ value }) => listings[value].turn(false),
  token: () => askForToken(),
  "sign-out"() {
    sessionStorage.clear();
    reloadAt("#");
  },
  dismiss: (control) => control.closest("dialog").close(),
};

const acting = new WeakSet();

/** A second press meanwhile does nothing, and a refusal is shown. */
async function act(control, action) {
  if (acting.has(control)) return;
  acting.add(control);
  complain();
  const [{ value, reason: error }] = await Promise.allSettled([(async () => action())()]);
  acting.delete(control);
  if (error?.needsToken) askForToken(error);
  else if (error) complain(error.message);
  noteWrite();
  redraw();
  if (value?.focus)
    requestAnimationFrame(() => document.querySelector(`[data-draft="${CSS.escape(value.focus)}"]`)?.focus());
}

export function listen(openSession) {
  document.addEventListener("click", (click) => {
    const control = click.target.closest("[data-action]");
    if (!control) return;
    if (isMeant(click, control)) act(control, () => BUTTONS[control.dataset.action](control, openSession()));
    else toast(MOVED);
  });

  onSubmit("composer", (_, submitter) => sendDraft(openSession().watch, submitter.value));

  onSubmit("redact-form", redact);

  onSubmit("new-form", async (fields) => {
    goTo(await createSession(Object.fromEntries(Object.entries(fields).filter(([, value]) => value))));
    byId("new-dialog").close();
    byId("new-form").reset();
  });

  onSubmit("token-form", async ({ token }) => {
    setToken(token.trim());
    byId("token-dialog").close();
    const { sessionId } = await getGrant().catch(() => ({})); // Drawing reads it too, and reports a refusal.
    reloadAt(sessionId && sessionId !== openSession()?.sessionId ? link(sessionId) : location.hash);
  });
}

function onSubmit(id, submit) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    act(byId(id), () => submit(Object.fromEntries(new FormData(byId(id))), event.submitter));
  };
}
