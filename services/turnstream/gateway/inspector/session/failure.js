// A run that failed, with its cause and the way to go on.

import { link } from "../core/address.js";
import { button, h } from "../core/dom.js";
import { clip, titleOf } from "../core/format.js";
import { may, mayBrowse } from "../core/grant.js";
import { readStates } from "../desk/states.js";
import { capField, isAtCap, tenantSpend } from "../desk/tenant.js";
import { origin } from "./cards.js";

const CAUSE_CHARS = 2_000;

const CAUSES = {
  model_error: "The model failed",
  context_overflow: "The context is too large",
  turn_limit: "The run reached its limit of turns",
  budget_exceeded: "The budget is spent",
  blocked: "A hook blocked the input",
  workers_lost: "The run's workers died",
};

export function failureCard(state, { namesSession = false, isLive = true } = {}) {
  const { sessionId, seq, tenant, closed, spawnedBy, failure } = state;
  const { errorCode, errorMessage = "", runId, time } = failure;
  const canRetry = isLive && !closed && may("retry");
  return h(
    "section.card.failure",
    { "data-key": `${sessionId}/${runId}`, "data-session": sessionId, "data-seq": seq, "aria-label": "Failed run" },
    namesSession && origin(state, time),
    h("header", h("b", CAUSES[errorCode] ?? "The run failed"), h("code.preview", errorCode)),
    h(
      "div.body",
      h("p.text", clip(errorMessage, CAUSE_CHARS)),
      spawnedBy && parentLine(spawnedBy),
      isLive && errorCode === "budget_exceeded" && tenant && tenantSpend(tenant),
      canRetry && outlook(errorCode, tenant),
    ),
    canRetry && h("div.actions", button("button.primary", "retry", "Retry")),
  );
}

function parentLine({ sessionId }) {
  const [parent = { sessionId }] = mayBrowse() ? readStates([{ sessionId, head: 0 }]).states : [];
  const name = mayBrowse() ? h("a", { href: link(sessionId) }, titleOf(parent)) : sessionId;
  return h("p", "A sub-agent of ", name, ", which hears only its first outcome. The answer of a retry stays here.");
}

function outlook(errorCode, tenant) {
  if (tenant && isAtCap(tenant)) return [h("p", "A retry fails again until the cap is raised."), capField(tenant)];
  return errorCode === "budget_exceeded" && h("p", "A retry has a new run budget. The session's budget goes on.");
}
