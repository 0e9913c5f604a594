// What the inbox and the failed runs share. Each lists sessions, and shows a part of their states.

import { filters, link } from "../core/address.js";
import { read } from "../core/api.js";
import { h } from "../core/dom.js";
import { titleOf } from "../core/format.js";
import { refusal } from "../core/notices.js";
import { POLL_MS, remote } from "../core/remote.js";

/**
 * The `states` of listed sessions. Each is read again when its `head` moves, or if it has none, every few seconds.
 * A session that cannot be read is among the `unread`, and holds up no other.
 */
export function readStates(sessions) {
  const readings = (sessions ?? []).map((session) => {
    const { sessionId, head: version } = session;
    const everyMs = version === undefined ? POLL_MS : undefined;
    const load = () => read(sessionId, "get_state");
    return { session, ...remote(`state:${sessionId}`, load, { version, everyMs, showsError: true }) };
  });
  return {
    states: readings.map(({ value }) => value).filter(Boolean),
    unread: readings.filter(({ error }) => error && error.code !== "not_found"),
    isRead: Boolean(sessions) && readings.every(({ value, error }) => value || error),
  };
}

/** What follows the cards. `emptyText` is given if there are none. */
export function deskFooter({ error, hasMore, isLater, isRead, unread }, emptyText) {
  if (error?.isFinal) return refusal(error);
  if (emptyText && !isRead) return h("div.empty", "Loading…");
  const isEmpty = emptyText && !unread.length;
  return [
    unread.map(unreadLine),
    isEmpty && h("div.empty", hasMore || isLater ? "Nothing on this page." : emptyText),
    Object.keys(filters()).length && h("p.faint", "The list's filters apply."),
  ];
}

const unreadLine = ({ session, error }) =>
  h("p.problem", h("a", { href: link(session.sessionId) }, titleOf(session)), ` cannot be read. ${error.message}`);
