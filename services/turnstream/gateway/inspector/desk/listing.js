// One page of the sessions that match some filters, read again every few seconds.

import { listSessions } from "../core/api.js";
import { button, h } from "../core/dom.js";
import { redraw } from "../core/frame.js";
import { POLL_MS, remote } from "../core/remote.js";

const FILL_MS = 1_000;

/** By name, for the pagers' buttons. */
export const listings = {};

export class Listing {
  /** It changes with the filters and the page. */
  question;
  #name;
  #limit;
  #filters;
  #cursors = [];
  #page;
  #turns = 0;

  constructor(name, limit) {
    this.#name = name;
    this.#limit = limit;
    listings[name] = this;
  }

  /** Until the answer comes, `sessions` are absent. */
  read(filters) {
    if (this.#filters !== JSON.stringify(filters)) [this.#filters, this.#cursors] = [JSON.stringify(filters), []];
    const query = { ...filters, cursor: this.#cursors.at(-1), limit: this.#limit };
    // A later page is read afresh at each visit, since what it held before may send the reader back.
    this.question = `list:${JSON.stringify(query)}${query.cursor ? this.#turns : ""}`;
    const { value, error } = remote(this.question, (isWanted) => fill(query, isWanted), { everyMs: POLL_MS });
    this.#page = value;
    if (query.cursor && value && !value.sessions.length && !value.cursor) {
      this.turn(false);
      redraw();
    }
    return { sessions: this.#page?.sessions, hasMore: Boolean(value?.cursor), isLater: Boolean(query.cursor), error };
  }

  turn(forward) {
    if (!forward) this.#cursors.pop();
    else if (this.#page?.cursor) this.#cursors.push(this.#page.cursor);
    this.#page = undefined;
    this.#turns += 1;
  }

  pager() {
    const [hasNext, hasPrevious] = [Boolean(this.#page?.cursor), this.#cursors.length > 0];
    const turn = (action, label, isOn) => button("button.quiet", action, label, { value: this.#name, disabled: !isOn });
    return (
      (hasNext || hasPrevious) &&
      h("footer.pager", turn("previous", "‹ Previous", hasPrevious), turn("next", "Next ›", hasNext))
    );
  }
}

/** The service looks at only so many sessions at a time, so a rare match can be many empty pages away. */
export async function fill(query, isWanted) {
  const sessions = [];
  const enoughAt = Date.now() + FILL_MS;
  let { cursor } = query;
  // To the service, a key with no tenant names only a session that has none. Here it means that of any tenant.
  const key = query.tenant ? undefined : query.key;
  const asked = key ? { ...query, key: undefined, search: query.search ?? key } : query;
  do {
    const page = await listSessions({ ...asked, cursor, limit: query.limit - sessions.length });
    sessions.push(...page.sessions.filter((one) => !key || one.key === key));
    cursor = page.cursor;
  } while (cursor && isWanted() && sessions.length < query.limit && (!sessions.length || Date.now() < enoughAt));
  return { sessions, cursor };
}
