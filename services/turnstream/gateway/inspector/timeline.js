// The list of events. Only the rows in sight exist.

import { byId, count, dateAndTime, h, perFrame, render, textOf } from "./dom.js";

const ROW_PX = 26; // As in style.css.
const SPARE_ROWS = 10;
const GIST_CHARS = 80;

const FAMILIES = [
  ["message", /^(message|input_accepted|queue)/],
  ["tool", /^(tool|bash|entry)/],
  ["notice", /^(approval|auto_retry|summarization|compaction|run_|rewind|context_|withheld)/],
  ["run", /^(agent_settled|input_finished|session)/],
];

export class Timeline {
  #list = byId("timeline");
  #filter = byId("event-filter");
  #events = [];
  #matching = [];
  #selected;
  #mustReveal = false;
  #following = true;
  #redraw = perFrame(() => this.#draw());

  /** `onSelect` gets a seq, or nothing for the live head. */
  constructor(onSelect) {
    this.#filter.oninput = this.#redraw;
    new ResizeObserver(this.#redraw).observe(this.#list);
    let lastTop = 0;
    this.#list.onscroll = () => {
      const { scrollTop, clientHeight, scrollHeight } = this.#list;
      if (scrollHeight - scrollTop - clientHeight < ROW_PX) this.#following = true;
      else if (scrollTop < lastTop) this.#following = false;
      lastTop = scrollTop;
      this.#redraw();
    };
    this.#list.onclick = ({ target }) => {
      const row = target.closest("[data-seq]");
      if (row) onSelect(Number(row.dataset.seq));
    };
    this.#list.onkeydown = (event) => {
      if (event.key === "Escape") return onSelect();
      const page = Math.floor(this.#list.clientHeight / ROW_PX);
      const step = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity }[
        event.key
      ];
      if (!step || !this.#matching.length) return;
      event.preventDefault();
      const from = this.#position() < 0 ? this.#matching.length : this.#position();
      this.#selected = this.#matching[Math.max(0, Math.min(from + step, this.#matching.length - 1))].seq;
      this.#mustReveal = true;
      onSelect(this.#selected);
    };
  }

  show(events, selected) {
    this.#mustReveal ||= selected !== this.#selected;
    this.#following ||= !selected && (this.#mustReveal || events !== this.#events);
    this.#events = events;
    this.#selected = selected;
    this.#draw();
  }

  #position() {
    return this.#selected ? this.#matching.findIndex(({ seq }) => seq === this.#selected) : -1;
  }

  #draw() {
    const list = this.#list;
    const rows = byId("rows");
    const wanted = this.#filter.value.trim().toLowerCase();
    const matching = (this.#matching = wanted
      ? this.#events.filter(({ type }) => type.includes(wanted))
      : this.#events);
    byId("event-count").textContent = count(matching.length, "event");
    rows.style.height = `${matching.length * ROW_PX}px`;

    const position = this.#position();
    if (this.#following && !this.#selected) list.scrollTop = list.scrollHeight;
    if (this.#mustReveal && position >= 0 && list.clientHeight) {
      const top = position * ROW_PX;
      list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + ROW_PX - list.clientHeight));
    }
    this.#mustReveal &&= Boolean(this.#selected) && (position < 0 || !list.clientHeight);

    const inSight = Math.ceil(list.clientHeight / ROW_PX);
    const first = Math.max(0, Math.min(Math.floor(list.scrollTop / ROW_PX), matching.length - inSight) - SPARE_ROWS);
    rows.style.paddingTop = `${first * ROW_PX}px`;
    render(
      rows,
      matching.slice(first, first + inSight + 2 * SPARE_ROWS).map((event, at) => this.#row(event, first + at)),
    );
    list.setAttribute("aria-activedescendant", position < 0 ? "" : `event-${this.#selected}`);
  }

  #row(event, position) {
    const attributes = {
      id: `event-${event.seq}`,
      role: "option",
      title: dateAndTime(event.time),
      "aria-selected": String(event.seq === this.#selected),
      "aria-posinset": position + 1,
      "aria-setsize": this.#matching.length,
      "data-seq": event.seq,
      "data-family": hasFailed(event) ? "failure" : FAMILIES.find(([, types]) => types.test(event.type))?.[0],
    };
    const gist = gistOf(event); // In a type that is newer than this page, a familiar field may hold anything.
    const preview = h("span.preview", typeof gist === "string" && gist.slice(0, GIST_CHARS));
    return h("div", attributes, h("span.seq", String(event.seq)), h("code", event.type), preview);
  }
}

const hasFailed = ({ isError, outcome, message }) => isError || outcome === "failed" || message?.stopReason === "error";

function gistOf(event) {
  const { message } = event;
  if (message && event.type !== "turn_end") {
    const blocks = Array.isArray(message.content) ? message.content : [];
    return message.command ?? message.errorMessage ?? (textOf(blocks) || message.role);
  }
  const named = event.toolName ?? event.outcome ?? event.decision ?? event.command ?? event.entry?.customType;
  return named ?? event.errorMessage ?? event.reason ?? event.name ?? event.agent ?? event.level ?? event.model;
}
