// What views read from the gateway. A view asks while it draws, gets what is known so far, and is drawn again.

import { redraw } from "./frame.js";

const MAX_ENTRIES = 400;
const MAX_READING = 4; // A browser opens six connections to a host. The event stream and a write need one each.
const RETRY_MS = 2_000;
const UNWANTED_MS = 1_500;
const REST_FACTOR = 5; // A slow question is asked less often, so that an open page is never much of a load.
const LONGEST_REST_MS = 15_000;

export const POLL_MS = 3_000;

const entries = new Map();
let reading = 0;
let writes = 0;
let fault;

/**
 * The `value` or `error` of `load(isWanted)`. It is read again when `version` changes, after an error that may
 * pass, and with `everyMs` also at that interval and after each write. Meanwhile the last value stands in.
 * An error that may pass makes the pane stale, unless the view `showsError` itself, beside the last value.
 */
export function remote(key, load, { version, everyMs, showsError } = {}) {
  const entry = entries.get(key) ?? { dueAt: 0 };
  entries.delete(key);
  entries.set(key, entry);
  if (entries.size > MAX_ENTRIES) entries.delete(entries.keys().next().value);
  entry.wantedAt = Date.now();
  const isDue = entry.version !== version || entry.dueAt <= Date.now() || (everyMs && entry.writes !== writes);
  if (isDue && !entry.isReading && reading < MAX_READING) read(entry, load, { version, everyMs, showsError });
  const { value, error } = entry;
  if (error && !error.isFinal && !showsError) fault ??= error;
  return { value, error, isCurrent: entry.dueAt > 0 && entry.version === version };
}

async function read(entry, load, { version, everyMs = Infinity, showsError }) {
  const began = Date.now();
  Object.assign(entry, { isReading: true, writes });
  reading += 1;
  const [{ value, reason: error }] = await Promise.allSettled([load(() => Date.now() < entry.wantedAt + UNWANTED_MS)]);
  reading -= 1;
  const mayPass = error && !error.isFinal;
  const restMs = mayPass ? RETRY_MS : Math.max(everyMs, Math.min(REST_FACTOR * (Date.now() - began), LONGEST_REST_MS));
  // A value that outlives an error is kept only if it answers the same question, or the view says that it is old.
  const kept = mayPass && (showsError || everyMs < Infinity || entry.version === version) ? entry.value : value;
  Object.assign(entry, { value: kept, error, version, dueAt: Date.now() + restMs, isReading: false });
  redraw();
}

/** Run `draw`, and return why something that it read is out of date, if anything is. */
export function faultDuring(draw) {
  fault = undefined;
  draw();
  return fault;
}

export function noteWrite() {
  writes += 1;
}

export function forgetAbout(sessionId) {
  for (const key of entries.keys()) if (String(key).includes(sessionId)) entries.delete(key);
}
