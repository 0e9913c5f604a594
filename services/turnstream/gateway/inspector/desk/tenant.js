// What a tenant has spent this month, beside its cap.

import { linkToList } from "../core/address.js";
import { getTenant, setCap } from "../core/api.js";
import { button, h } from "../core/dom.js";
import { count, joined, money } from "../core/format.js";
import { may } from "../core/grant.js";
import { remote } from "../core/remote.js";

const REFRESH_MS = 5_000;

const readTenant = (tenant) => remote(`tenant:${tenant}`, () => getTenant(tenant), { everyMs: REFRESH_MS });

export function isAtCap(tenant) {
  const { cost, monthlyCost } = (may("get_tenant") && readTenant(tenant).value) || {};
  return typeof monthlyCost === "number" && cost >= monthlyCost;
}

export const capField = (tenant) =>
  may("set_tenant") &&
  h(
    "div.cap",
    { "data-key": "cap" },
    h("input", {
      type: "number",
      min: 0,
      step: "any",
      "aria-label": "New monthly cap",
      placeholder: "New monthly cap",
    }),
    button("button", "raise-cap", "Raise the cap", { value: tenant }),
  );

export const TENANT_BUTTONS = {
  async "raise-cap"({ value: tenant, previousElementSibling: field }) {
    const { cost } = await getTenant(tenant);
    if (!(field.valueAsNumber > cost)) throw new Error(`Enter a cap above the ${money(cost)} that is already spent.`);
    await setCap(tenant, field.valueAsNumber);
  },
};

export function tenantSpend(tenant) {
  if (!may("get_tenant")) return h("span", tenant);
  const { value } = readTenant(tenant);
  const target = { href: linkToList({ tenant }), title: "List this tenant's sessions", "data-show": "sessions" };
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
