// How far the reader has scrolled. Each entry of the browser's history holds it, so that Back returns there.

import { byId } from "./dom.js";

/** The `key` of an item and its distance from the `top` of the window, until that item has been drawn. */
let sought;

const items = () => [...byId(document.body.dataset.shows === "desk" ? "desk-items" : "conversation").children];

function save() {
  const scroller = items()[0]?.closest(".scroll");
  const edge = scroller?.getBoundingClientRect().top;
  const item = scroller?.scrollTop && items().find((one) => one.getBoundingClientRect().bottom > edge);
  history.replaceState(item ? { key: item.dataset.key, top: item.getBoundingClientRect().top } : null, "");
}

export const soughtKey = () => sought?.key;

export function seekSavedPlace() {
  sought = history.state;
}

/** To be called after each drawing. */
export function returnToPlace() {
  const item = sought && items().find(({ dataset }) => dataset.key === sought.key);
  if (!item || item.parentElement.ariaBusy === "true") return;
  item.closest(".scroll").scrollTop += item.getBoundingClientRect().top - sought.top;
  sought = undefined;
}

for (const type of ["click", "scrollend"]) addEventListener(type, save, { capture: true });
