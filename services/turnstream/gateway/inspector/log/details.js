// The session at a point: its state, its run, the event, or the messages.

import { read } from "../core/api.js";
import { byId, h, render } from "../core/dom.js";
import { may } from "../core/grant.js";
import { json } from "../core/json.js";
import { remote } from "../core/remote.js";
import { facts } from "./facts.js";
import { waterfall } from "./waterfall.js";

const RECENT_EVENTS = 500;

const problem = (error) => error?.isFinal && h("p.problem", error.message);

const TABS = {
  state: ({ state, seq, log }) => state && facts(state, seq && { time: log.at(seq)?.time }),

  run: ({ loaded, log, seq }) => loaded && waterfall(loaded, (runId) => log.settledRun(runId), !seq),

  event({ log, seq = log.head }) {
    const event = seq && log.at(seq);
    return event && json(event);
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
  const tab = Object.hasOwn(TABS, chosen) ? chosen : "state";
  byId("tabs").elements.tab.value = tab;
  byId("details").ariaBusy = String(tab === "state" && !point.isCurrent);
  render(byId("details"), point.error ? h("p.problem", point.error.message) : TABS[tab](point));
}
