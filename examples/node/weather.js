// Serves a remote tool and drives a session, with only the NATS client.
//
// Run `turnstream serve` in this folder. It prints the path of a file with its NATS URL, which on Linux is this one:
//
//     npm install
//     TURNSTREAM_NATS=$(cat ~/.local/share/turnstream/nats/url) node weather.js [PROMPT]

import { randomUUID } from "node:crypto";
import { connect } from "@nats-io/transport-node";

// The offline demo model calls the tool that a prompt ends with. A real model needs only the question.
const message = process.argv[2] ?? 'Do I need an umbrella? call forecast {"city": "Oslo"}';
const nc = await open(process.env.TURNSTREAM_NATS ?? "nats://127.0.0.1:4222").catch((error) => {
  console.error(`Cannot connect to NATS (${error.message}). Start it, and set TURNSTREAM_NATS to its nats:// URL.`);
  process.exit(1);
});

// The NATS client ignores credentials in a URL, and that is where the local server's token is.
async function open(url) {
  const { host, username, password } = new URL(url);
  if (!host) throw new Error("the URL has no host");
  const [user, pass] = [username, password].map(decodeURIComponent);
  return connect({ servers: host, ...(pass ? { user, pass } : user && { token: user }) });
}

async function command(subject, body, timeout = 10_000) {
  const reply = (await nc.request(`turnstream.api.${subject}`, JSON.stringify(body), { timeout })).json();
  if (reply.error) throw new Error(`${reply.error.code}: ${reply.error.message}`);
  return reply;
}

function subscribe(subject, handle, queue) {
  nc.subscribe(subject, { queue, callback: (error, received) => (error ? console.error(error) : handle(received)) });
}

function forecast(call) {
  const { city } = call.json().args;
  nc.publish(`${call.headers.get("Turnstream-Callback")}.progress`, JSON.stringify({ content: `Looking at ${city}` }));
  call.respond(JSON.stringify({ content: `Rain in ${city}, 9 °C` }));
}

function show(received) {
  const event = received.json();
  if (event.ref) return; // It was too large for one message. get_blob would fetch it.
  if (event.type === "tool_execution_start") console.log(`${event.toolName} ${JSON.stringify(event.args)}`);
  if (event.type === "tool_execution_update") console.log(`  ${event.partialResult.content[0].text}`);
  if (event.assistantMessageEvent?.type === "text_delta") process.stdout.write(event.assistantMessageEvent.delta);
}

try {
  subscribe("turnstream.tools.forecast", forecast, "forecasters");
  const { sessionId } = await command("create", { name: "Weather" });
  subscribe(`turnstream.live.${sessionId}.*`, show);

  const result = await command(`${sessionId}.prompt`, { message, requestId: randomUUID(), wait: true }, 600_000);
  if (result.outcome !== "completed") throw new Error(`${result.outcome}: ${result.errorMessage ?? "no answer"}`);
  console.log(`\nThe session ${sessionId} used ${result.usage.totalTokens} tokens.`);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  await nc.drain();
}
