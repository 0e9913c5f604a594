// Where the time of a run went.

import { linkWith } from "../core/address.js";
import { h } from "../core/dom.js";
import { costOf, count, duration, joined } from "../core/format.js";
import { runParts } from "./runs.js";
import { spansOf } from "./spans.js";

const MAX_SPANS = 200;
const SCALE = 1_000;
const THINNEST = 8;

const KINDS = {
  queue: "Queueing",
  model: "Model",
  tool: "Tools",
  wait: "Waits",
  retry: "Retries",
  summary: "Summaries",
};

/** Of the last run in the loaded events. `wholeRun(id)` has the totals of one that began before them. */
export function waterfall({ events, conversation }, wholeRun, isLive) {
  const runId = events.findLast((event) => event.runId)?.runId;
  if (!runId) return h("p.faint", "There is no run at this point.");
  const run = conversation.runs.get(runId);
  const own = events.filter((event) => event.runId === runId);
  const all = spansOf(own);
  const spans = all.slice(-MAX_SPANS);
  const isCut = !run.isWhole || all.length > MAX_SPANS;
  const from = isCut && spans.length ? Math.min(...spans.map((span) => span.from)) : own[0].time;
  const to = Math.max(own.at(-1).time, !run.outcome && isLive ? Date.now() : 0);
  const whole = run.outcome && (run.isWhole ? run : wholeRun(runId));
  const beganAt = run.isWhole ? run.beganAt : whole?.beganAt;
  const kinds = Object.keys(KINDS).filter((kind) => spans.some((span) => span.kind === kind));
  return [
    h(
      "p.run-total",
      h("b", joined(run.outcome ?? "in progress", beganAt && duration(to - beganAt))),
      whole && h("span", costOf(whole.usage)),
    ),
    whole && h("p.faint", `${count(whole.usage.totalTokens, "token")} (${runParts(whole)})`),
    isCut && h("p.faint", "These are its latest steps. Choose an earlier point for those before."),
    h(
      "ol.waterfall",
      spans.map((span) => bar(span, from, to)),
    ),
    h(
      "p.legend",
      kinds.map((kind) => h("span", { "data-kind": kind }, KINDS[kind])),
    ),
  ];
}

function bar({ kind, label, depth, seq, from, to, hasFailed }, runFrom, runTo) {
  const scaled = (ms) => Math.round((SCALE * ms) / Math.max(1, runTo - runFrom));
  const ms = Math.max(0, (to ?? runTo) - from);
  const width = Math.max(THINNEST, scaled(ms));
  const x = Math.min(scaled(from - runFrom), SCALE - width);
  // The content security policy forbids `style` attributes, and those of SVG need none.
  const rect = svg("rect", { x, width, height: 1 });
  const track = svg("svg", { viewBox: `0 0 ${SCALE} 1`, preserveAspectRatio: "none", "aria-hidden": true }, rect);
  return h(
    "li",
    { "data-kind": kind, "data-failed": hasFailed, "data-open": to === undefined },
    h(
      "a",
      { href: linkWith({ seq, tab: "event" }), title: joined(KINDS[kind], label, hasFailed && "failed", `#${seq}`) },
      h("span.preview", `${"\u2003".repeat(depth)}${label}`),
      track,
      h("span.figure", duration(ms)),
    ),
  );
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
