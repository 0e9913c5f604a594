// One session, kept up to date: its events, its conversation and its state at the head.

import { command, openEvents } from "./api.js";
import { Conversation } from "./fold.js";

const RECENT_EVENTS = 5_000;
const STATE_INTERVAL_MS = 100;
const RECONNECT_MS = 2_000;

export class Watch {
  events = [];
  conversation = new Conversation();
  /** The events up to this seq are not loaded. */
  after;
  state;
  /** Why it is not up to date. */
  fault;
  #headOnOpening = Infinity;
  #source;
  #reconnect;
  #paused = false;
  #reading = false;
  #onChange;
  #onRefusal;
  #onRestore;

  constructor(sessionId, { onChange, onRefusal, onRestore }) {
    this.sessionId = sessionId;
    this.#onChange = onChange;
    this.#onRefusal = onRefusal;
    this.#onRestore = onRestore;
  }

  get head() {
    return this.events.at(-1)?.seq ?? this.after;
  }

  /** Whether what was logged before the stream opened has come, up to `seq` if one is given. */
  hasLoaded(seq = Infinity) {
    return this.head >= Math.min(seq, this.#headOnOpening);
  }

  async resume() {
    this.#paused = false;
    const [wentBack] = await Promise.all([this.#logWentBack(), this.#readState()]);
    if (this.#paused || this.#source || this.fault) return;
    if (wentBack) return this.#onRestore();
    this.after ??= Math.max(0, this.state.seq - RECENT_EVENTS);
    this.#headOnOpening = this.state.seq;
    this.#source = openEvents(this.sessionId, this.head);
    this.#source.onmessage = ({ data }) => this.#take(JSON.parse(data));
    // An EventSource does not say why it failed. The state that is read on resuming does.
    this.#source.onerror = () => this.#fail(new Error("The connection was lost."));
  }

  pause() {
    this.#paused = true;
    clearTimeout(this.#reconnect);
    this.#source?.close();
    this.#source = undefined;
  }

  /** Start again, from some way before this seq. */
  reachBack(seq) {
    this.pause();
    this.after = Math.max(0, seq - RECENT_EVENTS);
    this.events = [];
    this.conversation = new Conversation();
    this.resume();
  }

  /** Whether a restore has replaced the last event that is loaded. If the service is away, #readState says so. */
  async #logWentBack() {
    const last = this.events.at(-1);
    if (!last) return false;
    const page = await command(this.sessionId, "get_events", { after: last.seq - 1, limit: 1 }).catch(() => undefined);
    return page !== undefined && page.events[0]?.time !== last.time;
  }

  #take(event) {
    if (event.type === "log_restored") return this.#onRestore();
    if (event.seq) this.events.push(event);
    this.conversation.apply(event);
    this.#onChange();
    this.#catchUp();
  }

  /** The engine holds the rules of status, queues and approvals, so they are read and not worked out here. */
  async #catchUp() {
    if (this.#reading) return;
    this.#reading = true;
    while (!this.#paused && this.state.seq < this.head) {
      await this.#readState();
      await new Promise((resolve) => setTimeout(resolve, STATE_INTERVAL_MS));
    }
    this.#reading = false;
  }

  async #readState() {
    try {
      const state = await command(this.sessionId, "get_state");
      if (state.seq >= (this.state?.seq ?? 0)) this.state = state;
      if (!this.#paused) this.fault = undefined;
      this.#onChange();
    } catch (error) {
      this.#fail(error);
    }
  }

  #fail(error) {
    if (this.#paused) return;
    this.pause();
    this.fault = error;
    if (!error.isFinal) this.#reconnect = setTimeout(() => this.resume(), RECONNECT_MS);
    if (error.needsToken) this.#onRefusal(error);
    this.#onChange();
  }
}
