// The gateway. Addresses are relative, so that the page works behind a proxy's prefix.

const TOKEN_KEY = "turnstream-token";
const TIMEOUT_MS = 30_000;
const NO_TOKEN = "Enter the gateway's TURNSTREAM_HTTP_TOKEN, or a session token.";

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.needsToken = status === 401 || status === 403;
    this.isFinal = status >= 400 && status < 500;
  }
}

export const setToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

const query = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value));

const sessionPath = (sessionId) => `v1/sessions/${encodeURIComponent(sessionId)}`;

async function request(path, body) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => {
    throw new Refusal(0, "The gateway does not answer. Check that turnstream is running.");
  });
  if (response.ok) return response.json();
  if (response.status === 401 && !token) throw new Refusal(401, NO_TOKEN); // The gateway's own words are for programs.
  const reply = await response.json().catch(() => null); // A proxy's error is not JSON.
  throw new Refusal(response.status, reply?.error?.message ?? `The gateway answered ${response.status}.`);
}

export const listAgents = async () => (await request("v1/agents")).agents;

export const listSessions = (filters) => request(`v1/sessions?${query(filters)}`);

export const createSession = (body) => request("v1/sessions", body);

export const command = (sessionId, name, body = {}) => request(`${sessionPath(sessionId)}/${name}`, body);

export const openEvents = (sessionId, after) =>
  new EventSource(
    `${sessionPath(sessionId)}/events?after=${after}&${query({ token: sessionStorage.getItem(TOKEN_KEY) })}`,
  );
