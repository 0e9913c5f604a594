// All that waits for a person, across the sessions that the filters leave.

import { byId, h, render } from "../core/dom.js";
import { count } from "../core/format.js";
import { refusal } from "../core/notices.js";
import { Cards, waitId, waitsOf } from "../session/cards.js";
import { listQuery } from "./filters.js";
import { Listing } from "./listing.js";
import { emptyDesk, stateOf } from "./states.js";

const PAGE_SESSIONS = 50;

const listing = new Listing("inbox", PAGE_SESSIONS);
const cards = new Cards(byId("desk-items"));

/** A session that waits only for its sub-agents needs no person. */
const needsPerson = ({ status, waitingFor = [] }) =>
  status === "awaiting_approval" || waitingFor.length !== 1 || waitingFor[0] !== "agent";

function waitingSessions() {
  const query = listQuery();
  const page = listing.read({ ...query, waiting: query.waiting ?? "true" });
  return { ...page, sessions: page.sessions?.filter(needsPerson) };
}

/** How many sessions need a person. A sub-agent counts with its parent, which shows what it asks. */
export function inboxBadge() {
  const { sessions = [], hasMore } = waitingSessions();
  const ids = new Set(sessions.map(({ sessionId }) => sessionId));
  const amount = sessions.filter(({ spawnedBy }) => !ids.has(spawnedBy?.sessionId)).length;
  return amount && h("span.badge", { title: "Sessions that wait for a person" }, `${amount}${hasMore ? "+" : ""}`);
}

export function drawInbox() {
  const { sessions, hasMore, error } = waitingSessions();
  const states = (sessions ?? []).map(stateOf);
  // A sub-agent's approval is open in its ancestors too. The one with no `childId` is its own.
  const waits = new Map();
  for (const state of states.filter(Boolean)) {
    for (const wait of waitsOf(state)) {
      if (!waits.has(waitId(wait)) || !wait.childId) waits.set(waitId(wait), { wait, session: state });
    }
  }
  const isRead = sessions && states.every(Boolean);
  const oldestFirst = [...waits.values()].sort((one, other) => one.wait.time - other.wait.time);
  const shown = cards.draw(listing.question, oldestFirst, { isLive: true, namesSession: true, isComplete: isRead });
  render(byId("desk-heading"), h("h1", "Inbox"), isRead && h("span.faint", `${count(waits.size, "item")} waiting`));
  render(
    byId("desk-footer"),
    error?.isFinal ? refusal(error) : !shown && emptyDesk(isRead, hasMore, "Nothing waits for a person."),
    listing.pager(),
  );
}
