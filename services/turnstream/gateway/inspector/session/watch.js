// One session, kept up to date: its events, its conversation and its state at the head.

import { PROMPTLY, read, streamEvents } from "../core/api.js";
import { redraw } from "../core/frame.js";
import { askForToken } from "../core/notices.js";
import { Conversation } from "./fold.js";

export const WINDOW_EVENTS = 2_000;

const MAX_NEW_EVENTS = 50_000;
const STATE_INTERVAL_MS = 100;
const RECONNECT_MS = 2_000;
const PULSE_MS = 5_000;
const STALLED_MS = 30_000;
const RESTORED = "The session was restored from a backup, and has been read again.";

export class Watch {
  events = [];
  conversation = new Conversation();
  /** The events up to this seq are not loaded. */
  after;
  state;
  /** Why it is not up to date. */
  fault;
  #headOnOpening = Infinity;
  /** The head when the first event was loaded. A later redaction makes the loaded events untrue. */
  #loadedAsOf;
  #progressAt;
  /** Aborts the stream, while one is open. */
  #stream;
  #timer;
  #paused = false;
  #reading = false;
  #readAgain;

  /** `readAgain(notice)` is called when events that were read are no longer true. */
  constructor(sessionId, readAgain) {
    this.sessionId = sessionId;
    this.#readAgain = readAgain;
  }

  get head() {
    return this.events.at(-1)?.seq ?? this.after;
  }

  /** Whether what was logged before the stream opened has come. */
  get hasLoaded() {
    return this.head >= this.#headOnOpening;
  }

  async resume() {
    this.#paused = false;
    const [wentBack] = await Promise.all([this.#logWentBack(), this.#readState()]);
    if (this.#paused || this.#stream || this.fault) return;
    if (wentBack) return this.#readAgain(RESTORED);
    this.after ??= Math.max(0, this.state.seq - WINDOW_EVENTS);
    this.#headOnOpening = this.state.seq;
    if (!this.events.length) this.#loadedAsOf = this.state.seq;
    this.#stream = new AbortController();
    this.#listen(this.#stream.signal);
    this.#progressAt = Date.now();
    this.#timer = setInterval(() => this.#pulse(), PULSE_MS);
  }

  pause() {
    this.#paused = true;
    clearTimeout(this.#timer);
    this.#stream?.abort();
    this.#stream = undefined;
  }

  /** Start again, from some way before this seq. */
  reachBack(seq) {
    this.pause();
    this.after = Math.max(0, seq - WINDOW_EVENTS);
    this.events = [];
    this.conversation = new Conversation();
    this.resume();
  }

  async #listen(signal) {
    for await (const event of streamEvents(this.sessionId, this.head, signal)) {
      if (signal.aborted) return;
      try {
        this.#take(event);
      } catch (error) {
        reportError(error); // One event that the page cannot show must not hold up the rest.
      }
    }
    // The state that is read on resuming says why.
    if (!signal.aborted) this.#fail(new Error("The connection was lost."));
  }

  /** A stream is silent both when nothing happens and when its server hangs. The state tells which. */
  #pulse() {
    if (this.head >= this.state.seq) this.#progressAt = Date.now();
    if (Date.now() > this.#progressAt + STALLED_MS) this.#fail(new Error("The stream of events has stalled."));
    else this.#readState();
  }

  /** Whether a restore has replaced the last event that is loaded. If the service is away, #readState says so. */
  async #logWentBack() {
    const last = this.events.at(-1);
    if (!last) return false;
    const page = await read(this.sessionId, "get_events", { after: last.seq - 1, limit: 1 }, PROMPTLY).catch(
      () => undefined,
    );
    return page !== undefined && page.events[0]?.time !== last.time;
  }

  #take(event) {
    this.#progressAt = Date.now();
    if (event.type === "log_restored") return this.#readAgain(RESTORED);
    if (event.seq > this.#headOnOpening + MAX_NEW_EVENTS) return this.reachBack(event.seq); // Frees the older ones.
    if (event.type === "redacted" && event.seq > this.#loadedAsOf) return this.#readAgain();
    if (event.seq) this.events.push(event);
    this.conversation.apply(event);
    redraw();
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
      const state = await read(this.sessionId, "get_state", {}, PROMPTLY);
      if (state.seq >= (this.state?.seq ?? 0)) this.state = state;
      if (!this.#paused) this.fault = undefined;
      redraw();
    } catch (error) {
      this.#fail(error);
    }
  }

  #fail(error) {
    if (this.#paused) return;
    this.pause();
    this.fault = error;
    if (!error.isFinal) this.#timer = setTimeout(() => this.resume(), RECONNECT_MS);
    if (error.needsToken) askForToken(error);
    redraw();
  }
}
