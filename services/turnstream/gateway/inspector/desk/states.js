// What the inbox and the failed runs share. Each lists sessions, and shows a part of their states.

import { filters } from "../core/address.js";
import { read } from "../core/api.js";
import { h } from "../core/dom.js";
import { remote } from "../core/remote.js";

/** It is read again only when the list shows that the log has grown. One that cannot be read has nothing to show. */
export function stateOf({ sessionId, head }) {
  const { value, error } = remote(`state:${sessionId}`, () => read(sessionId, "get_state"), { version: head });
  return error?.isFinal ? { sessionId } : value;
}

export function emptyDesk(isRead, hasMore, text) {
  if (!isRead) return h("div.empty", "Loading…");
  const isFiltered = Object.keys(filters()).length > 0;
  return h(
    "div.empty",
    h("p", hasMore ? "Nothing on this page." : text),
    isFiltered && h("p", "The list's filters apply."),
  );
}
