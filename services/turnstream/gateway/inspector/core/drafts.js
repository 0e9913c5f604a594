// What has been typed and not sent. It lasts as long as the tab, and a field with a `data-draft` saves itself.

import { h } from "./dom.js";

const PREFIX = "turnstream-draft:";

/** Those for which the tab's storage had no room. They last until a reload. */
const unsaved = new Map();

export const getDraft = (key) => unsaved.get(key) ?? sessionStorage.getItem(PREFIX + key) ?? undefined;

export function setDraft(key, text) {
  dropDraft(key);
  try {
    sessionStorage.setItem(PREFIX + key, text);
  } catch {
    unsaved.set(key, text);
  }
}

export function dropDraft(key) {
  unsaved.delete(key);
  sessionStorage.removeItem(PREFIX + key);
}

/** What follows `start` in each key that begins with it. */
export const draftsUnder = (start) =>
  [...Object.keys(sessionStorage), ...[...unsaved.keys()].map((key) => PREFIX + key)]
    .filter((key) => key.startsWith(PREFIX + start))
    .map((key) => key.slice(PREFIX.length + start.length));

export const draftField = (selector, key, attributes) =>
  h(selector, { rows: 1, "data-key": key, "data-draft": key, ...attributes }, getDraft(key));

document.addEventListener(
  "input",
  ({ target }) => target.dataset.draft && setDraft(target.dataset.draft, target.value),
);
