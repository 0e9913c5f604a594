// One page of the sessions, read again every few seconds.

import { listAgents, listSessions } from "./api.js";
import { byId, dateAndTime, h, link, render, status } from "./dom.js";

const PAGE_SESSIONS = 30;
const REFRESH_MS = 3_000;
const AGENTS_EVERY = 10; // Readings. Agents seldom change, and listing them asks each one's worker.

export class SessionList {
  /** Grows with each reading. */
  version = 0;
  #filters = byId("filters");
  #cursors = [];
  #page;
  #fault;
  #timer;
  #reading;
  #onChange;
  #onRefusal;

  constructor({ onChange, onRefusal }) {
    this.#onChange = onChange;
    this.#onRefusal = onRefusal;
    this.#filters.onsubmit = (event) => event.preventDefault();
    this.#filters.oninput = () => this.#turnTo([]);
  }

  older() {
    if (this.#page.cursor !== this.#cursors.at(-1)) this.#turnTo([...this.#cursors, this.#page.cursor]);
  }

  newer() {
    this.#turnTo(this.#cursors.slice(0, -1));
  }

  #turnTo(cursors) {
    this.#cursors = cursors;
    byId("sessions").scrollTop = 0;
    this.refresh();
  }

  async refresh() {
    clearTimeout(this.#timer);
    if (document.hidden) return;
    const { state, agent, key } = Object.fromEntries(new FormData(this.#filters));
    const filters = { ...Object.fromEntries(new URLSearchParams(state)), agent, key: key.trim() };
    const reading = (this.#reading = listSessions({ ...filters, cursor: this.#cursors.at(-1), limit: PAGE_SESSIONS }));
    const [{ value, reason }] = await Promise.allSettled([reading]);
    if (reading !== this.#reading) return;
    this.#fault = reason;
    if (value) {
      if (this.version % AGENTS_EVERY === 0) this.#offerAgents();
      this.#page = value;
      this.version += 1;
    }
    if (reason?.needsToken) this.#onRefusal(reason);
    else this.#timer = setTimeout(() => this.refresh(), REFRESH_MS);
    this.#onChange();
  }

  async #offerAgents() {
    const [{ value: agents }] = await Promise.allSettled([listAgents()]);
    if (!agents) return; // The next reading of the list shows the fault.
    const field = this.#filters.elements.agent;
    const chosen = field.value;
    render(
      field,
      h("option", { value: "" }, "Any agent"),
      agents.map(({ name }) => h("option", name)),
    );
    field.value = chosen;
  }

  /** The open session's own state is fresher than the list's. */
  draw(openId, openState) {
    const { sessions, cursor } = this.#page ?? {};
    const rows = sessions?.map((one) => (one.sessionId === openId ? row({ ...one, ...openState }, true) : row(one)));
    const token = this.#fault?.needsToken && h("button", { "data-action": "token" }, "Enter a token");
    const nothing = cursor ? "No match so far. Older sessions are on the next page." : "No sessions.";
    render(
      byId("sessions"),
      this.#fault && h("li.empty", h("p", this.#fault.message), token),
      rows?.length === 0 ? h("li.empty", nothing) : rows,
    );
    byId("pager").hidden = !cursor && !this.#cursors.length;
    byId("older").disabled = !cursor;
    byId("newer").disabled = !this.#cursors.length;
  }
}

function row(session, isOpen) {
  const { sessionId, name, key, agent, parent, archived, unreadable, updatedAt } = session;
  const traits = [unreadable, agent, parent && "fork", archived && "archived"].filter(Boolean).join(" · ");
  return h(
    "li",
    h(
      "a",
      { href: link(sessionId), "aria-current": isOpen && "page" },
      h("b.preview", name ?? key ?? sessionId),
      !unreadable && h("time", { title: dateAndTime(updatedAt) }, age(updatedAt)),
      h("span.traits", status(session), h("span.preview", traits)),
    ),
  );
}

function age(time) {
  const minutes = Math.floor((Date.now() - time) / 60_000);
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes} min`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h` : `${Math.floor(minutes / 1440)} d`;
}
