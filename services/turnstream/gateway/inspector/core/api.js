// The gateway. Addresses are relative, so that the page works behind a proxy's prefix.

import { parse } from "./json.js";

const TOKEN_KEY = "turnstream-token";
const TIMEOUT_MS = 30_000;
const DATA = "data: "; // The gateway writes each event on one line that begins with this.
const NO_TOKEN = "Enter the gateway's TURNSTREAM_HTTP_TOKEN, or a session token.";

/**
 * For what is read all the time, so that a server that hangs is soon noticed. It is longer than the 10 s for which the
 * gateway tries to reach the api service, so that the gateway can say what is wrong.
 */
export const PROMPTLY = { timeoutMs: 12_000 };

/** A final one says that nothing was done. After any other, the request may have taken effect. */
class Refusal extends Error {
  constructor(status, message, code) {
    super(message);
    this.code = code;
    this.needsToken = status === 401 || status === 403;
    this.isFinal = status >= 400 && status < 500;
  }
}

/** By its path, the last write whose outcome is not known: its `text` and its `requestId`. */
const inDoubt = new Map();

export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN_KEY));

export const setToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

// `crypto.randomUUID` is missing where a page is served over plain HTTP.
export const newRequestId = () => `inspector-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;

const query = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value));

const sessionPath = (sessionId) => `v1/sessions/${encodeURIComponent(sessionId)}`;

const authorization = () => (hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}` } : {});

async function request(path, body, { timeoutMs = TIMEOUT_MS } = {}) {
  let response, text;
  try {
    response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { "Content-Type": "application/json", ...authorization() },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(timeoutMs),
    });
    text = await response.text();
  } catch {
    throw new Refusal(0, "The gateway does not answer. Check that turnstream is running.");
  }
  if (response.status === 401 && !hasToken()) throw new Refusal(401, NO_TOKEN); // Its own words are for programs.
  const reply = response.headers.get("Content-Type")?.includes("json") && parse(text); // A proxy's page is not JSON.
  if (response.ok && reply) return reply;
  const { message = `The gateway answered ${response.status}.`, code } = reply?.error ?? {};
  throw new Refusal(response.status, message, code);
}

/** A write takes effect once, whether the browser sends it again by itself or the user does after an error. */
async function writeOnce(path, body) {
  const text = JSON.stringify(body);
  if (inDoubt.get(path)?.text !== text) inDoubt.set(path, { text, requestId: newRequestId() });
  try {
    const reply = await request(path, { requestId: inDoubt.get(path).requestId, ...body });
    inDoubt.delete(path);
    return reply;
  } catch (error) {
    if (error.isFinal) inDoubt.delete(path);
    throw error;
  }
}

export const getGrant = () => request("v1/token", undefined, PROMPTLY);

export const getTenant = (tenant) => request(`v1/tenants/${encodeURIComponent(tenant)}`);

export const setCap = (tenant, monthlyCost) => request(`v1/tenants/${encodeURIComponent(tenant)}`, { monthlyCost });

export const listAgents = async () => (await request("v1/agents")).agents;

export const listSessions = (filters) => request(`v1/sessions?${query(filters)}`, undefined, PROMPTLY);

export const createSession = (body) => writeOnce("v1/sessions", body);

/** The next session is meant as a new one, even if it is just like one whose reply was lost. */
export const forgetLastCreate = () => inDoubt.delete("v1/sessions");

export const read = (sessionId, name, body = {}, options = {}) =>
  request(`${sessionPath(sessionId)}/${name}`, body, options);

export const write = (sessionId, name, body = {}) => writeOnce(`${sessionPath(sessionId)}/${name}`, body);

/** For a command that does no harm twice, and whose body does not tell a repeat from a later use. */
export const writeAnew = (sessionId, name, body) => write(sessionId, name, { ...body, requestId: newRequestId() });

export const bytesOf = (base64) => Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0));

export const parseMarkdown = async (texts) => (await request("inspector/markdown", { texts })).trees;

/**
 * The events past `after`, until the stream ends, fails or is aborted. It is read with `fetch`, since an EventSource
 * would need the token in its address, which a proxy may log.
 */
export async function* streamEvents(sessionId, after, signal) {
  const options = { headers: authorization(), cache: "no-store", signal };
  const response = await fetch(`${sessionPath(sessionId)}/events?after=${after}`, options).catch(() => undefined);
  if (!response?.ok) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let text; (text = (await reader.read().catch(() => ({}))).value); ) {
    const lines = text.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith(DATA)) yield parse(line.slice(DATA.length));
  }
}
