// Any part of a session's log, read when it is looked at. The newest events come from the watch.

import { bytesOf, read } from "../core/api.js";
import { may } from "../core/grant.js";
import { parse } from "../core/json.js";
import { remote } from "../core/remote.js";
import { RUN_EVENTS, Runs } from "./runs.js";

export const PAGE_EVENTS = 250;

export class Log {
  #watch;
  #runs = new Runs();
  #runScan;
  #fileEvents = [];
  #fileScan;

  constructor(watch) {
    this.#watch = watch;
    this.sessionId = watch.sessionId;
    this.#runScan = this.scan(RUN_EVENTS, (event) => this.#runs.apply(event));
    this.#fileScan = this.scan(["file_written", "file_deleted"], (event) => this.#fileEvents.push(event));
  }

  get head() {
    const { hasLoaded, head, state } = this.#watch;
    return hasLoaded ? head : (state?.seq ?? 0);
  }

  /** Nothing while it is being read. */
  at(seq) {
    return this.between(seq - 1, seq)?.[0];
  }

  /** The events past `after` and up to `upTo`. Nothing while some are being read. */
  between(after, upTo) {
    const { events, after: watched = Infinity, head } = this.#watch;
    if (watched === Infinity) return undefined;
    const parts = [];
    for (
      let from = after - (after % PAGE_EVENTS);
      after < watched && from < Math.min(upTo, watched);
      from += PAGE_EVENTS
    ) {
      const to = Math.min(from + PAGE_EVENTS, watched);
      const { value } = remote(`events:${this.sessionId}:${from}-${to}`, () => readPage(this.sessionId, from, to));
      parts.push(value?.slice(Math.max(0, after - from), upTo - from));
    }
    if (upTo > watched) parts.push(upTo <= head && events.slice(Math.max(0, after - watched), upTo - watched));
    return parts.every(Boolean) ? parts.flat() : undefined;
  }

  /** A function that brings the log's events of these types, or all, to `take`, in order, and says how far it has come. */
  scan(types, take) {
    const key = Symbol("scan");
    const only = (events) => events.filter(({ type }) => types?.includes(type) ?? true).forEach(take);
    let reached = 0;
    const readOn = async () => {
      const body = { after: reached, types: may("get_events", "types") ? types : undefined };
      const { events, next } = await readEvents(this.sessionId, body);
      only(events);
      reached = next ?? events.at(-1)?.seq ?? reached;
    };
    return () => {
      const { events, after, head } = this.#watch;
      if (reached < after) {
        remote(key, readOn, { version: reached });
      } else if (reached < head) {
        only(events.slice(reached - after));
        reached = head;
      }
      return reached;
    };
  }

  /** All `runs` from the first, as far as the seq that has been `reached`. */
  runs() {
    return { reached: this.#runScan(), runs: this.#runs };
  }

  /** The events of files up to this seq. Nothing until the log has been read that far. */
  fileEvents(upTo) {
    return this.#fileScan() >= upTo ? this.#fileEvents.filter(({ seq }) => seq <= upTo) : undefined;
  }

  /** Nothing until the log has been read as far as its end. */
  settledRun(runId) {
    if (!this.#runs.get(runId)?.outcome) this.#runScan();
    return this.#runs.get(runId)?.outcome && this.#runs.get(runId);
  }
}

async function readPage(sessionId, after, upTo) {
  const found = [];
  while (after + found.length < upTo) {
    const { events } = await readEvents(sessionId, { after: after + found.length, limit: upTo - after - found.length });
    if (!events.length) break;
    found.push(...events);
  }
  return found;
}

async function readEvents(sessionId, body) {
  const { events, next } = await read(sessionId, "get_events", body);
  for (const [at, { ref }] of events.entries()) if (ref) events[at] = await readLarge(sessionId, ref);
  return { events, next };
}

/** An event that is too large for one NATS message is listed as a stub. */
async function readLarge(sessionId, ref) {
  const chunks = [];
  for (let offset = 0, size = 1; offset < size; offset += chunks.at(-1).length) {
    const chunk = await read(sessionId, "get_blob", { ref, offset });
    chunks.push(bytesOf(chunk.data));
    size = chunk.size;
  }
  return parse(await new Blob(chunks).text());
}
