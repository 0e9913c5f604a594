// The recorded request behind an answer.

import { read } from "../core/api.js";
import { byId, h, render } from "../core/dom.js";
import { count } from "../core/format.js";
import { json, parse } from "../core/json.js";

export async function showRequest(sessionId, seq, hash) {
  const { body } = await read(sessionId, "get_request", { seq });
  const exact = new Blob([body], { type: "application/octet-stream" });
  const save = byId("request-save");
  Object.assign(save, { href: URL.createObjectURL(exact), download: `${sessionId}-${seq}.json` });
  byId("request-title").textContent = `The request behind #${seq}`;
  render(byId("request-facts"), `${count(exact.size, "byte")}, with the SHA-256 `, h("code", hash));
  render(byId("request-body"), json(parse(body)));
  byId("request-dialog").showModal();
}

// Nothing of a request stays in the page, since it may be redacted later.
byId("request-dialog").onclose = () => {
  URL.revokeObjectURL(byId("request-save").href);
  render(byId("request-body"));
};
