// What surrounds the conversation: its heading, a banner, and what is waiting.

import { link, linkWith } from "../core/address.js";
import { button, byId, h, render } from "../core/dom.js";
import { costOf, count, distance, status, titleOf } from "../core/format.js";
import { may, mayBrowse } from "../core/grant.js";
import { isMemory } from "../files/memory.js";
import { Cards, waitsOf } from "./cards.js";
import { drawComposer, pendingSends } from "./composer.js";
import { failureCard } from "./failure.js";
import { queue } from "./queue.js";

const cards = new Cards(byId("waiting"), { growsUp: true });

/** `state` is that at `seq`, or at the head. A past point may have an `error`, or not be `isShown` yet. */
export function drawControls(watch, { seq, state, error, isShown }) {
  const { sessionId, fault, conversation } = watch;
  const isLive = Boolean(state && !seq && !state.closed && !fault?.isFinal);
  drawHeading(sessionId, seq, state);
  render(
    byId("banner"),
    fault?.isFinal ? faultBanner(fault) : seq && pastBanner(seq, isShown, error),
    state?.withheld && withheldBanner(state.withheld, isLive),
  );
  cards.draw(`${sessionId}/${seq && state?.seq}`, state ? waitsOf(state) : [], { isLive });
  render(
    byId("pending"),
    isLive && pendingSends(watch),
    state?.failure && failureCard(state, { isLive }),
    state && queue(state, conversation.queued, isLive),
  );
  drawComposer(state, isLive && !isMemory(sessionId));
}

function drawHeading(sessionId, seq, state) {
  const name = titleOf(state ?? { sessionId });
  document.title = `${name} · turnstream`;
  const canFork = state?.boundary && state.seq === (seq ?? state.seq);
  const title = canFork ? "Make an independent session from this point" : "Choose a point with nothing in progress";
  const dueAt = !seq && state?.timers?.length && Math.min(...state.timers.map((timer) => timer.dueAt));
  const parent = mayBrowse() && state?.spawnedBy?.sessionId;
  // Each session has a button of its own, so that the second click of a double one does not fork the fork.
  const fork = { "data-key": `fork/${sessionId}`, value: state?.seq, disabled: !canFork, title };
  render(
    byId("heading"),
    h("h1.preview", name),
    state && (isMemory(sessionId) ? h("span.status", "memory") : status(state)),
    parent && h("a.aside", { href: link(parent) }, "↑ Parent"),
    dueAt && h("a.aside", { href: linkWith({ tab: "state" }) }, `Timer in ${distance(dueAt) ?? "under a minute"}`),
    h("span.aside.total", state?.usage && costOf(state.usage)),
    state && may("redact") && button("button.quiet", "redact", "Redact…"),
    may("fork") && !isMemory(sessionId) && button("button", "fork", "Fork", fork),
  );
}

const faultBanner = ({ message, needsToken }) =>
  h("p", { "data-tone": "bad" }, message, needsToken && button("button", "token", "Enter a token"));

function pastBanner(seq, isShown, error) {
  const back = h("a", { href: linkWith({ seq: undefined }) }, "Back to live");
  if (error) return h("p", { "data-tone": "bad" }, `#${seq} cannot be shown. ${error.message}`, back);
  return h("p", isShown ? `The session as it was at #${seq}.` : `Loading #${seq}…`, back);
}

function withheldBanner(withheld, isLive) {
  const amount = new Set(withheld.flatMap(({ seqs }) => seqs)).size;
  const models = [...new Set(withheld.map(({ model }) => model))].join(" and ");
  return h(
    "p",
    { "data-tone": "warn" },
    `Context is withheld: ${models} refused ${count(amount, "message")}, in whole or in part.`,
    isLive && may("restore_withheld") && button("button", "restore", "Send it again"),
  );
}
