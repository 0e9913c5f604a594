// The form of filters. The address holds them, so that a reload, Back and a shared link keep them.

import { filters, linkWith } from "../core/address.js";
import { listAgents } from "../core/api.js";
import { byId, h, render } from "../core/dom.js";
import { remote } from "../core/remote.js";

const TYPING_MS = 200;
const AGENTS_MS = 30_000; // Agents seldom change, and listing them asks each one's worker.

const form = byId("filters");
const fields = [...form.elements].filter(({ name }) => name);

let typing;

/** The filters as `list` takes them. */
export function listQuery() {
  const chosen = filters();
  const query = Object.fromEntries(fields.map(({ name }) => [name, chosen[name]?.trim() || undefined]));
  const { updatedAfter, metadata } = query;
  return { ...query, updatedAfter: Date.parse(updatedAfter) || undefined, metadata: metadata && asObject(metadata) };
}

/** `plan=gold` is short for `{"plan": "gold"}`. Other values than strings need the JSON. */
function asObject(text) {
  const [name, ...value] = text.split("=");
  return text.startsWith("{") ? text : JSON.stringify({ [name.trim()]: value.join("=").trim() });
}

export function drawFilters() {
  const chosen = filters();
  const { value: agents = [] } = remote("agents", listAgents, { everyMs: AGENTS_MS });
  const names = new Set([...agents.map(({ name }) => name), chosen.agent].filter(Boolean));
  const options = [...names].map((name) => h("option", { "data-key": name }, name));
  render(form.elements.agent, h("option", { value: "" }, "Any"), options);
  for (const field of typing ? [] : fields) {
    if (field.value !== (chosen[field.name] ?? "")) field.value = chosen[field.name] ?? "";
  }
  const folded = fields.filter(({ name }) => name !== "search" && chosen[name]).length;
  render(byId("filter-count"), folded && String(folded));
  byId("filter-reset").hidden = !folded;
}

function apply() {
  clearTimeout(typing);
  typing = undefined;
  location.replace(linkWith(Object.fromEntries(new FormData(form))));
}

form.oninput = ({ target }) => {
  clearTimeout(typing);
  typing = setTimeout(apply, target.tagName === "SELECT" ? 0 : TYPING_MS);
};
form.onchange = apply;
form.onsubmit = (event) => event.preventDefault();
byId("filter-reset").onclick = () => {
  for (const field of fields) field.value = "";
  apply();
};
