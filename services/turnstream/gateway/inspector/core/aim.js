// Others change what the page shows, so a button can come to lie under a pointer that was aimed at another.
// A button inside a `data-guarded` element takes a press only if the pointer came to it, and not it to the pointer.

const SECOND_THOUGHT_MS = 1_500;
const STILL_MS = 2_000;

/** The pointer's last event. */
let last;
let aimedAt;
let refused;
let isWheeling = false;

const elementAt = (event) => event && document.elementFromPoint(event.clientX, event.clientY);

const buttonAt = (event) => elementAt(event)?.closest("[data-guarded] button");

const isRecent = (event) => event && performance.now() < event.timeStamp + STILL_MS;

function aimAt(button) {
  aimedAt = button;
  refused = undefined;
}

function follow(event) {
  // A mouse stays where it was left. A finger that has been away for a while aims anew.
  const from = event.pointerType === "mouse" || isRecent(last) ? last : undefined;
  if (buttonAt(event) !== buttonAt(from)) aimAt(buttonAt(event));
  last = event;
}

/** Whether this click is meant for this button. After a refusal and a pause, a second one is. */
export function isMeant(click, button) {
  const isByKeyboard = click.detail === 0;
  if (isByKeyboard || button === aimedAt || !button.closest("[data-guarded]")) return true;
  if (refused?.button !== button) refused = { button, at: click.timeStamp };
  if (click.timeStamp > refused.at + SECOND_THOUGHT_MS) aimAt(button);
  return button === aimedAt;
}

/** Whether the pointer is moving about in this element, where nothing should then shift. */
export const isAimingIn = (element) => isRecent(last) && element.contains(elementAt(last));

addEventListener("pointermove", follow);
addEventListener("pointerdown", follow);
addEventListener("wheel", () => (isWheeling = true), { passive: true });
addEventListener(
  "scrollend",
  () => {
    if (isWheeling) aimAt(buttonAt(last)); // The user has brought it there.
    isWheeling = false;
  },
  { capture: true },
);
