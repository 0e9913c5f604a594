// What the token allows, as the gateway reports it. A view offers a control only if it can work.

import { getGrant } from "./api.js";
import { remote } from "./remote.js";

const REFRESH_MS = 60_000;
const ACTOR = "inspector";

let grant;

export function readGrant() {
  const reading = remote("grant", getGrant, { everyMs: REFRESH_MS });
  grant = reading.value;
  return reading;
}

/** Whether the token may send this command, and with this field if one is given. */
export function may(command, field) {
  const fields = grant?.commands[command];
  return Boolean(fields && (!field || fields.includes(field)));
}

/** Whether the token reaches past one session. */
export const mayBrowse = () => may("list");

/** A token with the chat view is shown the conversation, and too little of the log to be worth a pane. */
export const seesLog = () => Boolean(grant && grant.view !== "chat");

/** A session token gets its own actor from the gateway, or none. */
export const actor = () => (grant?.sessionId ? undefined : ACTOR);
