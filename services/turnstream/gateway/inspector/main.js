// The inspector. Its address says what is shown, and one function draws all of that from what is known.
//
// core/     drawing, reading from the gateway, the token, drafts
// desk/     what spans sessions: the list and its filters, the inbox, failed runs
// session/  the middle pane: a conversation, and all that acts on it
// log/      the right pane: the timeline, and the state and the run at a point
// files/    the files at a point, and memories

import { listen } from "./actions.js";
import { address, link, linkWith } from "./core/address.js";
import { byId } from "./core/dom.js";
import { drawWith, redraw } from "./core/frame.js";
import { mayBrowse, readGrant, seesLog } from "./core/grant.js";
import { askForToken, markStale, toast } from "./core/notices.js";
import { returnToPlace, seekSavedPlace } from "./core/place.js";
import { faultDuring } from "./core/remote.js";
import { drawFailed } from "./desk/failed.js";
import { drawInbox } from "./desk/inbox.js";
import { drawSessions } from "./desk/sessions.js";
import { SessionPage } from "./session/page.js";

const VIEWS = new Map([
  ["inbox", { title: "Inbox", draw: drawInbox }],
  ["failed", { title: "Failed runs", draw: drawFailed }],
]);

/** The `SessionPage`, if a session is open. */
let open;
let place;
let hasAskedForToken = false;

function route(navigation) {
  const { session, seq, view } = address();
  if (session !== open?.sessionId) {
    open?.watch.pause();
    open = session ? new SessionPage(session, readAgain) : undefined;
    if (!document.hidden) open?.watch.resume();
  }
  if (open) open.seq = Math.max(0, Number.parseInt(seq)) || undefined;
  const shows = drawLayout();
  if (place !== (session ?? view)) {
    place = session ?? view;
    showPane(shows === "welcome" ? "sessions" : "main");
    if (navigation) byId(open ? "reader" : "desk").focus();
  }
  seekSavedPlace();
  redraw();
}

/** A restore or a redaction has changed the log, so nothing that was read of it can be kept. */
function readAgain(notice) {
  open?.watch.pause();
  open = undefined;
  byId("request-dialog").close();
  route();
  if (notice) toast(notice);
}

function drawLayout() {
  const { value: grant, error } = readGrant();
  const hasDesk = VIEWS.has(address().view) && (grant ? mayBrowse() : !error?.isFinal);
  document.body.dataset.shows = open ? "session" : hasDesk ? "desk" : "welcome";
  return document.body.dataset.shows;
}

function draw() {
  const { view, tab } = address();
  const { value: grant, error: grantError } = readGrant();
  if (grant?.sessionId && !open) location.replace(link(grant.sessionId));
  if (grantError?.needsToken && !hasAskedForToken) askForToken(grantError);
  hasAskedForToken = Boolean(grantError?.needsToken);

  drawLayout();
  const desk = !open && mayBrowse() && VIEWS.get(view);
  if (!open) document.title = desk ? `${desk.title} · turnstream` : "turnstream";
  byId("main-label").textContent = desk?.title ?? "Conversation";
  byId("log-pane").hidden = byId("log-label").hidden = Boolean(grant ?? grantError?.isFinal) && !seesLog();
  const watchFault = open?.watch.fault;
  const drawPane = (id, drawIt, otherFault) =>
    markStale(byId(id), faultDuring(drawIt) ?? otherFault, { withCause: id === "main-pane" });
  drawPane("main-pane", () => (open ? open.drawConversation() : desk?.draw?.()), watchFault);
  drawPane("log-pane", () => seesLog() && open?.drawLog(tab), watchFault);
  const listFault = mayBrowse() ? undefined : (watchFault ?? grantError);
  drawPane("sessions-pane", () => drawSessions({ view, open: open?.watch.state, grantError }), listFault);
  returnToPlace();
}

function showPane(name) {
  document.body.dataset.pane = byId("panes").elements.pane.value = name;
  redraw();
}

listen(() => open);

// On a narrow screen, a link brings up the pane that it changes.
document.addEventListener("click", ({ target }) => {
  const pane = target.closest("a")?.closest("[data-show]")?.dataset.show;
  if (pane) showPane(pane);
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  showPane("sessions");
  byId("filters").elements.search.focus();
});

byId("tabs").onchange = ({ target }) => location.replace(linkWith({ tab: target.value }));
byId("panes").onchange = ({ target }) => showPane(target.value);

// A browser opens about six connections to one host, so a tab out of sight gives up its stream.
document.addEventListener("visibilitychange", () => {
  if (document.hidden) open?.watch.pause();
  else open?.watch.resume();
});

addEventListener("hashchange", route);
drawWith(draw);
route();
