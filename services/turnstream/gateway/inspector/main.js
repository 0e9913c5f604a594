// The page. Its address says what is shown: #session=ID, and &seq=N for a past point.

import { command, createSession, listAgents, setToken } from "./api.js";
import { drawControls } from "./controls.js";
import { ConversationView } from "./conversation.js";
import { Details } from "./details.js";
import { byId, h, link, perFrame, render } from "./dom.js";
import { Conversation } from "./fold.js";
import { SessionList } from "./sessions.js";
import { Timeline } from "./timeline.js";
import { Watch } from "./watch.js";

const TOAST_MS = 8_000;
const ACTOR = "inspector";

/** The open session: its `watch`, `view` and `details`, the chosen `seq`, and the conversation that was `past` then. */
let open;
let toastTimer;

const redraw = perFrame(draw);
const timeline = new Timeline((seq) => location.replace(link(open.watch.sessionId, seq)));
// A token for one session cannot list the others, which is no reason to interrupt its holder.
const sessions = new SessionList({ onChange: redraw, onRefusal: (error) => open || askForToken(error) });

function route(navigation) {
  const address = new URLSearchParams(location.hash.slice(1));
  const sessionId = address.get("session") || undefined;
  if (sessionId !== open?.watch.sessionId) {
    open?.watch.pause();
    const watch = sessionId && new Watch(sessionId, { onChange: redraw, onRefusal: askForToken, onRestore });
    open = watch && { watch, view: new ConversationView(sessionId), details: new Details(watch, redraw) };
    if (!document.hidden) watch?.resume();
    document.body.toggleAttribute("data-open", Boolean(open));
    showPane(open ? "conversation" : "sessions");
    if (navigation) byId("reader").focus();
  }
  if (open) open.seq = Number.parseInt(address.get("seq")) || undefined;
  redraw();
}

/** The log was put back from a backup, so nothing that was read of it can be kept. */
function onRestore() {
  open.watch.pause();
  open = undefined;
  route();
  toast("The session was restored from a backup, and has been read again.");
}

function draw() {
  sessions.draw(open?.watch.sessionId, open?.watch.state);
  if (!open) {
    document.title = "turnstream";
    return;
  }
  const { watch, view, details, seq } = open;
  if (seq > 0 && seq <= watch.after) watch.reachBack(seq);
  const state = details.stateAt(seq);
  drawControls(watch, seq, state);
  const loaded = watch.hasLoaded(seq);
  if (loaded) view.draw((seq ? conversationAt(seq) : watch.conversation).items);
  byId("reader").hidden = !loaded && Boolean(watch.fault?.isFinal);
  byId("conversation").ariaBusy = String(!loaded);
  byId("earlier").hidden = !loaded || (!view.hasHidden && !watch.after);
  timeline.show(watch.events, seq);
  details.draw(seq, state, sessions.version);
}

function conversationAt(seq) {
  const events = open.watch.events.filter((event) => event.seq <= seq);
  const span = `${events[0]?.seq}-${events.length}`;
  if (open.past?.span !== span) open.past = { span, conversation: new Conversation(events) };
  return open.past.conversation;
}

function showPane(name) {
  document.body.dataset.pane = byId("panes").elements.pane.value = name;
}

function askForToken(error) {
  byId("token-reason").textContent = error?.message ?? "";
  if (!byId("token-dialog").open) byId("token-dialog").showModal();
}

function toast(message) {
  clearTimeout(toastTimer);
  render(byId("toast"), message && h("p", message));
  if (message) toastTimer = setTimeout(toast, TOAST_MS);
}

/** Run what a control does. A second press meanwhile does nothing, and a refusal is shown. */
async function act(control, action) {
  if (control.dataset.acting) return;
  control.dataset.acting = "true";
  toast();
  try {
    await action(control);
  } catch (error) {
    if (error.needsToken) askForToken(error);
    else toast(error.message);
  }
  delete control.dataset.acting;
  redraw();
}

const send = (name, body) => command(open.watch.sessionId, name, body);

function goTo({ sessionId }) {
  location.hash = link(sessionId);
  sessions.refresh();
}

const BUTTONS = {
  async new() {
    const option = ({ name, online }) =>
      h("option", { value: name, selected: name === "default" }, name, !online && " (no worker)");
    render(byId("new-form").elements.agent, (await listAgents()).map(option));
    byId("new-dialog").showModal();
  },
  fork: async () => goTo(await send("fork", { seq: open.seq })),
  abort: () => send("abort", { runId: open.watch.state.runId }),
  clear: () => send("clear_queue"),
  restore: () => send("restore_withheld"),
  approve: ({ value }) => send("approve", { approvalId: value, allow: true, actor: ACTOR }),
  deny: ({ value }) => send("approve", { approvalId: value, allow: false, actor: ACTOR }),
  earlier() {
    if (!open.view.hasHidden) open.watch.reachBack(open.watch.after);
    open.view.showMore();
  },
  older: () => sessions.older(),
  newer: () => sessions.newer(),
  token: () => askForToken(),
  dismiss: (button) => button.closest("dialog").close(),
};

const FORMS = {
  async composer({ message }, submitter) {
    // The run may end, or begin, while this is on its way. `streamingBehavior` is right either way.
    await send("prompt", { message, streamingBehavior: submitter.value });
    const field = byId("composer").elements.message;
    if (field.value.startsWith(message)) field.value = field.value.slice(message.length);
    field.focus();
    byId("reader").scrollTop = 0;
  },
  async "new-form"({ agent, name }) {
    byId("new-dialog").close();
    goTo(await createSession({ agent, name }));
    byId("new-form").reset();
  },
  "token-form"({ token }) {
    setToken(token.trim());
    byId("token-form").reset();
    byId("token-dialog").close();
    open?.watch.pause();
    open = undefined;
    route();
    sessions.refresh();
  },
};

document.addEventListener("click", ({ target, detail: clicks }) => {
  // An answered approval gives its place to the next, which the second half of a double click must not answer.
  if (clicks > 1 && target.closest(".approval")) return;
  const button = target.closest("[data-action]");
  if (button) act(button, BUTTONS[button.dataset.action]);
  if (target.closest("#sessions a")) showPane("conversation");
});

for (const [id, submit] of Object.entries(FORMS)) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    act(event.target, (form) => submit(Object.fromEntries(new FormData(form)), event.submitter));
  };
}

byId("composer").elements.message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit(byId("send"));
};

byId("tabs").onchange = redraw;
byId("panes").onchange = ({ target }) => showPane(target.value);

// A browser opens about six connections to one host, so a tab out of sight gives up its stream.
document.addEventListener("visibilitychange", () => {
  if (document.hidden) open?.watch.pause();
  else open?.watch.resume();
  sessions.refresh();
});

addEventListener("hashchange", route);
route();
sessions.refresh();
