// All that waits for a person, across the sessions that the filters leave.

import { byId, h, render } from "../core/dom.js";
import { count } from "../core/format.js";
import { Cards, waitsOf } from "../session/cards.js";
import { listQuery } from "./filters.js";
import { Listing } from "./listing.js";
import { deskFooter, readStates } from "./states.js";

const PAGE_SESSIONS = 50;

const listing = new Listing("inbox", PAGE_SESSIONS);
const firstPage = new Listing("badge", PAGE_SESSIONS);
const cards = new Cards(byId("desk-items"));

/** A session that waits only for its sub-agents needs no person. */
const needsPerson = ({ status, waitingFor = [] }) =>
  status === "awaiting_approval" || waitingFor.some((kind) => kind !== "agent");

function waitingSessions(from) {
  const query = listQuery();
  const page = from.read({ ...query, waiting: query.waiting ?? "true" });
  return { ...page, sessions: page.sessions?.filter(needsPerson) };
}

/** How many sessions need a person. A sub-agent counts with its parent, which shows what it asks. */
export function inboxBadge() {
  const { sessions = [], hasMore } = waitingSessions(firstPage);
  const ids = new Set(sessions.map(({ sessionId }) => sessionId));
  const amount = sessions.filter(({ spawnedBy }) => !ids.has(spawnedBy?.sessionId)).length;
  return amount && h("span.badge", { title: "Sessions that wait for a person" }, `${amount}${hasMore ? "+" : ""}`);
}

export function drawInbox() {
  const { sessions, ...page } = waitingSessions(listing);
  // Newer sessions can push one off the page, so only its own state says whether its card has ended.
  const listed = new Set(sessions?.map(({ sessionId }) => sessionId));
  const unlisted = cards.sessionsIn(listing.question).filter(({ sessionId }) => !listed.has(sessionId));
  const { states, unread, isRead } = readStates(sessions && [...sessions, ...unlisted]);
  // A sub-agent's approval is open in its ancestors too. The one with no `childId` is its own.
  const waits = new Map();
  for (const one of states.flatMap(waitsOf)) if (!waits.has(one.id) || !one.wait.childId) waits.set(one.id, one);
  const oldestFirst = [...waits.values()].sort((one, other) => one.wait.time - other.wait.time);
  const shown = cards.draw(listing.question, oldestFirst, { isLive: true, namesSession: true, isComplete: isRead });
  render(byId("desk-heading"), h("h1", "Inbox"), isRead && h("span.faint", `${count(waits.size, "item")} waiting`));
  render(
    byId("desk-footer"),
    deskFooter({ ...page, isRead, unread }, !shown && "Nothing waits for a person."),
    listing.pager(),
  );
}
