// A session's runs, with the totals that the log gives for them.

import { number, tokenParts } from "../core/format.js";

const GIST_CHARS = 80;
const NO_USAGE = { input: 0, output: 0, cacheRead: 0, cacheWrite: 0, totalTokens: 0 };

/** These are all that the totals and the durations need. */
export const RUN_EVENTS = [
  "input_accepted",
  "run_retried",
  "agent_start",
  "input_finished",
  "compaction_end",
  "agent_settled",
];

export class Runs {
  /** Those that have settled, each with its `number` and the `seq` of its end. */
  settled = [];
  #byId = new Map();
  #seesBeginnings = false;

  get(runId) {
    return this.#byId.get(runId);
  }

  /** The events may begin in the middle of a run. That one is not marked `isWhole`. */
  apply(event) {
    const { type, runId, seq, time } = event;
    if (!seq) return;
    this.#seesBeginnings ||= seq === 1 || type === "run_retried" || (type === "input_accepted" && !event.queue);
    if (!runId) return;
    if (!this.#byId.has(runId)) {
      const totals = { usage: NO_USAGE, summaryTokens: 0, unreported: NO_USAGE };
      this.#byId.set(runId, { id: runId, beganAt: time, isWhole: this.#seesBeginnings, ...totals });
    }
    const run = this.#byId.get(runId);
    if (type === "compaction_end" && event.result) {
      run.summaryTokens += event.result.usage.totalTokens;
      run.unreported = sum(run.unreported, event.result.usage);
    } else if (type === "input_finished") {
      run.gist = (event.errorMessage ?? event.text)?.slice(0, GIST_CHARS) ?? run.gist;
      run.version = event.agentVersion ?? run.version;
      // This is the engine's total since the input before: answers, summaries and sub-agents. A dropped input has none.
      if (event.usage?.totalTokens) Object.assign(run, { usage: sum(run.usage, event.usage), unreported: NO_USAGE });
    } else if (type === "agent_settled") {
      const usage = sum(run.usage, run.unreported); // A summary that follows the last answer belongs to no input.
      this.settled.push(Object.assign(run, { usage, seq, outcome: event.outcome, endedAt: time }));
      run.number = this.settled.length;
      this.#seesBeginnings = true;
    }
  }
}

const sum = (one, other) =>
  Object.fromEntries(Object.keys({ ...one, ...other }).map((part) => [part, (one[part] ?? 0) + (other[part] ?? 0)]));

export const runParts = ({ usage, summaryTokens }) =>
  `${tokenParts(usage)}${summaryTokens ? `; ${number(summaryTokens)} for summaries` : ""}`;
