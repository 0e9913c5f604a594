// The sessions whose last run failed, each with its cause.

import { byId, h, render } from "../core/dom.js";
import { failureCard } from "../session/failure.js";
import { listQuery } from "./filters.js";
import { Listing } from "./listing.js";
import { deskFooter, readStates } from "./states.js";

const PAGE_SESSIONS = 30;

const listing = new Listing("failed", PAGE_SESSIONS);

export function drawFailed() {
  const { sessions, ...page } = listing.read({ ...listQuery(), lastOutcome: "failed" });
  const { states, unread, isRead } = readStates(sessions);
  const cards = states.filter((state) => state.failure).map((state) => failureCard(state, { namesSession: true }));
  render(byId("desk-heading"), h("h1", "Failed runs"), h("span.faint", "Retry goes on from where a run stopped."));
  render(byId("desk-items"), cards);
  render(
    byId("desk-footer"),
    deskFooter({ ...page, isRead, unread }, !cards.length && "No session's last run has failed."),
    listing.pager(),
  );
}
