// The session at a point: its state, its run, its files, the event, or the messages.

import { read } from "../core/api.js";
import { button, byId, h, render } from "../core/dom.js";
import { may } from "../core/grant.js";
import { json } from "../core/json.js";
import { remote } from "../core/remote.js";
import { files } from "../files/files.js";
import { facts } from "./facts.js";
import { waterfall } from "./waterfall.js";

const RECENT_EVENTS = 500;

const MESSAGE_EVENTS = ["message_end", "message_added", "message_imported"];

const problem = (error) => error?.isFinal && h("p.problem", error.message);

const TABS = {
  state: ({ state, seq, log }) => state && facts(state, seq && { time: log.at(seq)?.time }),

  run: ({ loaded, log, seq }) => loaded && waterfall(loaded, (runId) => log.settledRun(runId), !seq),

  files,

  event({ log, seq = log.head }) {
    const event = seq && log.at(seq);
    const canRedact = MESSAGE_EVENTS.includes(event?.type) && may("redact");
    const redact = canRedact && button("button.danger", "redact", "Redact this message…", { "data-seq": seq });
    return event && [redact, json(event)];
  },

  messages({ log: { sessionId, head }, seq = head }) {
    if (!seq || !may("get_messages")) return undefined;
    const after = Math.max(0, seq - RECENT_EVENTS);
    const { value, error } = remote(`messages:${sessionId}`, () => read(sessionId, "get_messages", { seq, after }), {
      version: seq,
    });
    return [problem(error), after && h("p.faint", `Those after #${after}.`), value && json(value)];
  },
};

export function drawDetails(chosen, point) {
  const tab = Object.hasOwn(TABS, chosen) ? chosen : point.isMemory ? "files" : "state";
  byId("tabs").elements.tab.value = tab;
  byId("details").ariaBusy = String(tab === "state" && !point.isCurrent);
  render(byId("details"), point.error ? h("p.problem", point.error.message) : TABS[tab](point));
}
