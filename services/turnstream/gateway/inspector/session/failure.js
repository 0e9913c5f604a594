// A run that failed, with its cause and the way to go on.

import { button, h } from "../core/dom.js";
import { clip } from "../core/format.js";
import { may } from "../core/grant.js";
import { tenantSpend } from "../desk/tenant.js";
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
  const { sessionId, seq, tenant, closed, failure } = state;
  const { errorCode, errorMessage = "", runId, time } = failure;
  return h(
    "section.card.failure",
    { "data-key": `${sessionId}/${runId}`, "data-session": sessionId, "data-seq": seq, "aria-label": "Failed run" },
    namesSession && origin(state, time),
    h("header", h("b", CAUSES[errorCode] ?? "The run failed"), h("code.preview", errorCode)),
    h(
      "div.body",
      h("p.text", clip(errorMessage, CAUSE_CHARS)),
      errorCode === "budget_exceeded" && tenant && tenantSpend(tenant),
    ),
    isLive && !closed && may("retry") && h("div.actions", button("button.primary", "retry", "Retry")),
  );
}
