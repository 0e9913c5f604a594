// A session's state as a list of facts: what it has spent, its timers, its sub-agents and its forks.

import { link, linkToList, linkWith } from "../core/address.js";
import { button, h } from "../core/dom.js";
import { clip, costOf, count, dateAndTime, joined, money, number, status, tokenParts } from "../core/format.js";
import { may, mayBrowse } from "../core/grant.js";
import { json } from "../core/json.js";
import { POLL_MS, remote } from "../core/remote.js";
import { fill } from "../desk/listing.js";
import { readStates } from "../desk/states.js";
import { tenantSpend } from "../desk/tenant.js";
import { memoryLink } from "../files/memory.js";

const MAX_RELATIVES = 20;
const MAX_BRANCHES = 120; // Each is a request.
const PREVIEW_CHARS = 200;
const SELDOM_MS = 30_000;

/** A `past` point has its `time`. What only the present knows, such as a tenant's spend, is then left out. */
export function facts(state, past) {
  const { sessionId, usage, parent, spawnedBy, tenant, timers, withheld } = state;
  const rows = {
    Point: `#${state.seq}${state.boundary ? ", a boundary" : ""}`,
    Status: status(state),
    Agent: state.agent,
    Model: state.model,
    Thinking: state.thinkingLevel !== "off" && state.thinkingLevel,
    Tokens: [number(usage.totalTokens), " ", h("span.faint", `(${tokenParts(usage)})`)],
    Cost: usage.cost !== undefined && money(usage.cost),
    Tenant: tenant && (past ? tenant : tenantSpend(tenant)),
    Memory: mayBrowse() && memoryLink(state),
    Queued: state.inputIds.length && count(state.inputIds.length, "input"),
    Timers: timers?.length && timers.map((one) => timer(one, !past)),
    Withheld: withheld?.map(withholding),
    "Called by": spawnedBy && sessionLink(spawnedBy.sessionId),
    "Sub-agents": mayBrowse() && subAgents(state, past, { left: MAX_BRANCHES }),
    Parent: parent && sessionLink(parent.sessionId, parent.seq),
    Forks: mayBrowse() && forks(state),
    Key: state.key,
    Id: h("code", sessionId),
    Hash: h("code.preview", { title: state.hash }, state.hash),
    Instructions: state.instructions && h("pre", clip(state.instructions)),
    Metadata: state.metadata && json(state.metadata),
  };
  const row = ([name, value]) => h("div", { "data-key": name }, h("dt", name), h("dd", { "data-fact": name }, value));
  const shown = Object.entries(rows).filter(([, value]) => value);
  return h("dl", shown.map(row));
}

function sessionLink(sessionId, seq) {
  const label = seq ? `${sessionId} #${seq}` : sessionId;
  return mayBrowse() ? h("a", { href: link(sessionId, seq) }, label) : label;
}

const withholding = ({ what, model, seqs }) =>
  h(
    "div",
    `The ${what} from ${model}, at`,
    seqs.map((seq) => [" ", h("a", { href: linkWith({ seq }) }, `#${seq}`)]),
  );

function timer({ timerId, dueAt, message, cron, timezone, cancelOnInput }, isLive) {
  const cancel = { value: timerId, "aria-label": `Cancel the timer ${timerId}` };
  return h(
    "div.timer",
    { "data-key": timerId, "data-guarded": "" },
    h("b.preview", timerId),
    isLive && may("unschedule") && button("button.inline", "unschedule", "Cancel", cancel),
    h("span", joined(dateAndTime(dueAt), cron, timezone, cancelOnInput && "unless an input comes first")),
    h("span.faint.preview", message.slice(0, PREVIEW_CHARS)),
  );
}

function relatives(filter, when) {
  const load = (isWanted) => fill({ ...filter, limit: MAX_RELATIVES }, isWanted);
  return remote(`relatives:${JSON.stringify(filter)}`, load, when).value;
}

const listAll = (filter) => h("a", { href: linkToList(filter), "data-show": "sessions" }, "List them all");

/** Of a state, or of a listed session. They are read often only while it works. */
function subAgents(session, past, branches) {
  const filter = { spawnedBy: session.sessionId };
  const isIdle = session.status === "idle";
  const when = isIdle ? { version: session.head ?? session.seq, everyMs: SELDOM_MS } : { everyMs: POLL_MS };
  const page = branches.left-- > 0 ? relatives(filter, when) : undefined;
  // An unreadable session may be listed without its `spawnedBy`.
  const children = page?.sessions.filter((one) => one.spawnedBy && (!past || one.createdAt <= past.time));
  if (!children?.length) return page?.cursor && listAll(filter);
  const branch = (child) => {
    const name = h("a.preview", { href: link(child.sessionId), title: child.sessionId }, child.name ?? child.agent);
    const [state] = !past && branches.left-- > 0 ? readStates([child]).states : [];
    const cost = state && h("span.faint.figure", costOf(state.usage));
    return h("li", h("div", name, !past && status(child), cost), subAgents(child, past, branches));
  };
  return h("ul.tree", children.reverse().map(branch), page.cursor && h("li", listAll(filter)));
}

/** Those that branch off at this point or before it. */
function forks({ sessionId: parent, seq }) {
  const page = relatives({ parent }, { everyMs: SELDOM_MS });
  const children = page?.sessions.filter((one) => one.parent?.seq <= seq);
  const row = (fork) => h("div", sessionLink(fork.sessionId), h("span.faint", ` at #${fork.parent.seq}`));
  return children?.length && [children.map(row), page.cursor && listAll({ parent })];
}
