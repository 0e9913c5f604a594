// What the page says about itself: a refusal, a pane that is stale, the need for a token.

import { button, byId, h, render } from "./dom.js";
import { clock } from "./format.js";

const TOAST_MS = 8_000;

const staleSince = new Map();
let toastTimer;

export function toast(message) {
  clearTimeout(toastTimer);
  render(byId("toast"), message && h("p", message));
  if (message) toastTimer = setTimeout(toast, TOAST_MS);
}

/** A toast would lie behind an open dialog, so a dialog has a line of its own for a refusal. */
export function complain(message) {
  for (const line of document.querySelectorAll(".complaint")) line.textContent = "";
  const line = document.querySelector("dialog[open] .complaint");
  if (line) line.textContent = message ?? "";
  else toast(message);
}

export function askForToken(error) {
  byId("token-reason").textContent = error?.message ?? "";
  if (!byId("token-dialog").open) byId("token-dialog").showModal();
}

export const refusal = ({ message, needsToken }) =>
  h("div.empty", h("p", message), needsToken && button("button", "token", "Enter a token"));

/** Say that this pane is out of date because of `fault`, or, with none that may pass, stop saying so. */
export function markStale(pane, fault, { withCause = false } = {}) {
  const isStale = Boolean(fault && !fault.isFinal);
  if (!isStale) staleSince.delete(pane);
  else if (!staleSince.has(pane)) staleSince.set(pane, Date.now());
  pane.toggleAttribute("data-stale", isStale);
  render(
    pane.querySelector(".stale"),
    isStale &&
      h("p", h("b", `Stale since ${clock(staleSince.get(pane))}. `), withCause && `${fault.message} `, "Reconnecting…"),
  );
}
