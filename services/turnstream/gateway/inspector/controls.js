// What surrounds the conversation: its heading, a banner, what is waiting, and the composer.

import { byId, dateAndTime, h, json, link, render, status } from "./dom.js";

const PREVIEW_CHARS = 200;

/** `state` is that at `seq`, or at the head. */
export function drawControls({ sessionId, fault }, seq, state) {
  const name = state?.name ?? state?.key;
  document.title = `${name ?? sessionId} · turnstream`;
  const canFork = state?.boundary && state.seq === (seq ?? state.seq);
  const title = canFork ? "Make an independent session from this point" : "Choose a point with nothing in progress";
  render(
    byId("heading"),
    h("h1.preview", name ?? sessionId),
    state && status(state),
    h("code.faint.preview", name && sessionId),
    h("button", { "data-action": "fork", disabled: !canFork && "", title }, "Fork"),
  );
  render(byId("banner"), fault ? faultBanner(fault) : seq && pastBanner(sessionId, seq));

  const isLive = Boolean(state && !seq && !state.closed && !fault?.isFinal);
  const isBusy = state?.status !== "idle";
  render(
    byId("waiting"),
    state?.pendingApprovals.map((one) => approval(one, isLive)),
    state && queues(state, isLive),
  );
  byId("composer").hidden = !isLive;
  byId("abort").hidden = byId("follow-up").hidden = !isBusy;
  byId("send").textContent = state?.runId ? "Steer" : "Send";
  byId("composer").elements.message.placeholder = state?.runId
    ? "Steer the run, or queue a follow-up"
    : "Send a prompt";
}

const faultBanner = ({ message, isFinal, needsToken }) =>
  h(
    "p",
    { "data-tone": "bad" },
    isFinal ? message : `${message} Reconnecting…`,
    needsToken && h("button", { "data-action": "token" }, "Enter a token"),
  );

const pastBanner = (sessionId, seq) =>
  h("p", `The session as it was at #${seq}.`, h("a", { href: link(sessionId) }, "Back to live"));

function approval({ approvalId, toolName, args, reason, expiresAt }, isLive) {
  const remarks = [reason, expiresAt && `Expires ${dateAndTime(expiresAt)}`].filter(Boolean).join(" · ");
  return h(
    "section.approval",
    { "data-key": approvalId, "aria-label": `Approval of ${toolName}` },
    h("header", h("b", "Allow ", h("code", toolName), "?"), h("span", remarks)),
    json(args, { whole: true }),
    isLive &&
      h(
        "div.actions",
        h("button", { "data-action": "deny", value: approvalId }, "Deny"),
        h("button.primary", { "data-action": "approve", value: approvalId }, "Approve"),
      ),
  );
}

function queues({ steering, followUp }, isLive) {
  const row = (kind) => (text) => h("li", h("b", kind), h("span.preview", text.slice(0, PREVIEW_CHARS)));
  const rows = [...steering.map(row("Steer")), ...followUp.map(row("Follow-up"))];
  const clear = isLive && h("button.quiet", { "data-action": "clear" }, "Clear");
  return rows.length && h("section.queues", { "aria-label": "Queued inputs" }, h("ul", rows), clear);
}
