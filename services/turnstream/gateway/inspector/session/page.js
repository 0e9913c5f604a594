// An open session: its conversation in the middle, and its log beside it, live or at a past point.

import { read } from "../core/api.js";
import { byId } from "../core/dom.js";
import { seekSavedPlace, soughtKey } from "../core/place.js";
import { forgetAbout, remote } from "../core/remote.js";
import { isMemory } from "../files/memory.js";
import { drawDetails } from "../log/details.js";
import { Log, PAGE_EVENTS } from "../log/log.js";
import { drawTimeline } from "../log/timeline.js";
import { loadDraft } from "./composer.js";
import { drawControls } from "./controls.js";
import { ConversationView } from "./conversation.js";
import { Conversation } from "./fold.js";
import { Watch, WINDOW_EVENTS } from "./watch.js";

export class SessionPage {
  /** The point that is shown, or nothing for the live head. */
  seq;
  #log;
  #view;
  #pastReach = WINDOW_EVENTS;
  #past;

  constructor(sessionId, readAgain) {
    forgetAbout(sessionId); // It may have been redacted since it was last open.
    this.sessionId = sessionId;
    this.watch = new Watch(sessionId, readAgain);
    this.#log = new Log(this.watch);
    this.#view = new ConversationView((runId) => this.#log.settledRun(runId));
    byId("earlier").hidden = true;
    loadDraft(sessionId);
  }

  showEarlier() {
    seekSavedPlace();
    this.#view.showMore();
    if (!this.#view.hasHidden) this.#reachBack();
  }

  toggleExact(seq) {
    this.#view.toggleExact(Number(seq));
  }

  #reachBack() {
    if (this.seq) this.#pastReach += WINDOW_EVENTS;
    else this.watch.reachBack(this.watch.after);
  }

  drawConversation() {
    const { watch, seq } = this;
    const { state, error, isCurrent } = this.#state();
    const loaded = error ? undefined : this.#loaded();
    const soughtSeq = Number.parseInt(soughtKey());
    drawControls(watch, { seq, state, error, isShown: loaded && isCurrent });
    if (loaded) this.#view.draw(loaded.conversation.items, state?.withheld, soughtSeq);
    if (soughtSeq <= loaded?.after) this.#reachBack();
    byId("reader").hidden = !loaded && Boolean(error ?? watch.fault?.isFinal);
    byId("conversation").ariaBusy = String(!loaded);
    if (loaded) byId("earlier").hidden = !this.#view.hasHidden && !loaded.after;
  }

  drawLog(tab) {
    const [log, seq, loaded] = [this.#log, this.seq, this.#loaded()];
    drawTimeline(log, seq);
    drawDetails(tab, { log, seq, loaded, isMemory: isMemory(this.sessionId), ...this.#state() });
  }

  /** While a past state is being read, the one that was read before stands in. */
  #state() {
    const { sessionId, seq, watch } = this;
    if (!seq) return { state: watch.state, isCurrent: true };
    const { value, error, isCurrent } = remote(`past:${sessionId}`, () => read(sessionId, "get_state", { seq }), {
      version: seq,
    });
    return error && isCurrent ? { error, isCurrent } : { state: value ?? watch.state, isCurrent };
  }

  /** The `events` past `after` that lead up to the point, and their `conversation`. Nothing while they load. */
  #loaded() {
    if (!this.seq) return this.watch.hasLoaded ? this.watch : undefined;
    const upTo = Math.min(this.seq, this.#log.head);
    const after = Math.max(0, Math.floor((upTo - this.#pastReach) / PAGE_EVENTS) * PAGE_EVENTS);
    if (this.#past?.after === after && this.#past.upTo === upTo) return this.#past;
    const events = upTo && this.#log.between(after, upTo);
    if (!events) return undefined;
    this.#past = { after, upTo, events, conversation: new Conversation(events) };
    return this.#past;
  }
}
