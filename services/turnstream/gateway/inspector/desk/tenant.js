// What a tenant has spent this month, beside its cap.

import { linkWith } from "../core/address.js";
import { getTenant } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, joined, money } from "../core/format.js";
import { may } from "../core/grant.js";
import { remote } from "../core/remote.js";

const REFRESH_MS = 5_000;

export function tenantSpend(tenant) {
  if (!may("get_tenant")) return h("span", tenant);
  const { value } = remote(`tenant:${tenant}`, () => getTenant(tenant), { everyMs: REFRESH_MS });
  const target = { href: linkWith({ tenant }), title: "List this tenant's sessions", "data-show": "sessions" };
  const name = h("a.preview", target, tenant);
  if (!value) return h("div.spend", name);
  const { cost = 0, monthlyCost: cap, month, usage, maxRuns } = value;
  const hasCap = typeof cap === "number";
  const levels = hasCap && { value: cost, max: cap, low: 0.8 * cap, high: 0.999 * cap, optimum: 0 };
  return h(
    "div.spend",
    name,
    h("b", hasCap ? `${money(cost)} of ${money(cap)}` : `${money(cost)}, no cap`),
    hasCap && h("meter", { ...levels, "aria-label": "Share of the monthly cap" }),
    h(
      "span.faint",
      joined(
        hasCap && cost >= cap && "At the cap",
        month,
        count(usage.totalTokens, "token"),
        maxRuns && `${count(maxRuns, "run")} at once`,
      ),
    ),
  );
}
