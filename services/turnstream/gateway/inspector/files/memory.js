// A memory is a session that has files and no runs.

import { link, linkToList } from "../core/address.js";
import { listAgents, listSessions, read } from "../core/api.js";
import { h } from "../core/dom.js";
import { mayBrowse } from "../core/grant.js";
import { remote } from "../core/remote.js";

const REFRESH_MS = 30_000;

export function isMemory(sessionId) {
  const load = async () => (await read(sessionId, "get_events", { limit: 1 })).events[0].memory;
  return Boolean(mayBrowse() && remote(`is-memory:${sessionId}`, load).value);
}

/** To the memory of this session's user. It is looked up in the list, since `open_memory` would make one. */
export function memoryLink({ agent, tenant, metadata, seq }) {
  const { value: agents = [] } = remote("agents", listAgents, { everyMs: REFRESH_MS });
  const namedBy = agents.find(({ name }) => name === agent)?.memory;
  if (namedBy === true) {
    return h("a", { href: linkToList({ memories: true, tenant }), "data-show": "sessions" }, "List the memories");
  }
  const key = namedBy && metadata?.[namedBy];
  if (!key && key !== 0) return undefined;
  const query = { memories: true, key: String(key), tenant };
  const when = { version: seq, everyMs: REFRESH_MS };
  const { value } = remote(`memory:${JSON.stringify(query)}`, () => listSessions(query), when);
  const [memory] = value?.sessions ?? [];
  return memory ? h("a", { href: link(memory.sessionId) }, query.key) : value && `${query.key}, which has none yet`;
}
