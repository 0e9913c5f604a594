// The session at a point, as the service reports it: its state and lineage, the event, or the messages.

import { command, listSessions } from "./api.js";
import { byId, count, h, json, link, render, status } from "./dom.js";

const RECENT_EVENTS = 500;
const MAX_FORKS = 20;

/** The newest answer to a question that keeps changing. One request is in flight at a time. */
class Latest {
  #asked;
  #answered;
  #busy = false;
  #onChange;
  value;
  error;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  get isCurrent() {
    return this.#asked === this.#answered;
  }

  async ask(question, request) {
    this.#asked = question;
    if (this.#busy || this.isCurrent) return;
    this.#busy = true;
    [this.value, this.error] = await request().then(
      (value) => [value],
      (error) => [undefined, error],
    );
    this.#answered = question;
    this.#busy = false;
    this.#onChange();
  }
}

export class Details {
  #watch;
  #past;
  #messages;
  #forks;

  constructor(watch, onChange) {
    this.#watch = watch;
    [this.#past, this.#messages, this.#forks] = [new Latest(onChange), new Latest(onChange), new Latest(onChange)];
  }

  /** The state at `seq`, or at the head. While it is being read, the one before stands in. */
  stateAt(seq) {
    if (!seq) return this.#watch.state;
    this.#past.ask(seq, () => command(this.#watch.sessionId, "get_state", { seq }));
    return this.#past.error ? undefined : (this.#past.value ?? this.#watch.state);
  }

  draw(seq, state, listVersion) {
    const { sessionId, events, after } = this.#watch;
    const show = (...content) => render(byId("details"), content);
    if (!state) return show(seq && this.#past.error && h("p.problem", this.#past.error.message));
    const point = seq ?? state.seq;
    switch (byId("tabs").elements.tab.value) {
      case "state":
        this.#forks.ask(listVersion, () => listSessions({ parent: sessionId, limit: MAX_FORKS }));
        return show(facts(state, this.#forks.value));
      case "event":
        return show(events[point - after - 1] && json(events[point - after - 1]));
      case "messages": {
        const body = { seq: point, after: Math.max(0, point - RECENT_EVENTS) };
        this.#messages.ask(point, () => command(sessionId, "get_messages", body));
        const { value, error } = this.#messages;
        const scope = h("p.faint", `Those after #${body.after}.`);
        return show(error && h("p.problem", error.message), body.after && scope, value && json(value));
      }
    }
  }
}

function facts(state, forks) {
  const { usage, parent } = state;
  const cached = usage.cacheRead + usage.cacheWrite;
  const split = `(${usage.input} in, ${usage.output} out${cached ? `, ${cached} cached` : ""})`;
  const children = forks?.sessions.filter((one) => one.parent); // An unreadable session may be listed without one.
  const rows = {
    Point: `#${state.seq}${state.boundary ? ", a boundary" : ""}`,
    Status: status(state),
    Agent: state.agent,
    Model: state.model,
    Thinking: state.thinkingLevel !== "off" && state.thinkingLevel,
    Key: state.key,
    Queued: state.inputIds.length && count(state.inputIds.length, "input"),
    Tokens: [usage.totalTokens.toLocaleString("en"), " ", h("span.faint", split)],
    Parent: parent && h("a", { href: link(parent.sessionId, parent.seq) }, `${parent.sessionId} #${parent.seq}`),
    Forks: children?.length && [children.map(forkLink), forks.cursor && h("span.faint", "and older ones")],
    Hash: h("code.preview", { title: state.hash }, state.hash),
    Metadata: state.metadata && json(state.metadata),
  };
  const shown = Object.entries(rows).filter(([, value]) => value);
  return h(
    "dl",
    shown.map(([name, value]) => [h("dt", name), h("dd", { "data-fact": name }, value)]),
  );
}

const forkLink = ({ sessionId, parent }) =>
  h("div", h("a", { href: link(sessionId) }, sessionId), h("span.faint", ` at #${parent.seq}`));
