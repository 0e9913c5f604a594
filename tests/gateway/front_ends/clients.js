// Holds the real clients of the AI SDK and of AG-UI for a test, which calls their methods through lines of JSON.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const warnings = [];
console.warn = (...parts) => warnings.push(parts.join(" "));
console.error = () => {};

async function chat({ sdk: name, api, headers, body, id, messages = [], results = {}, finished }) {
  const sdk = await import(name);
  const state = {
    status: "ready",
    messages,
    snapshot: (thing) => structuredClone(thing),
    pushMessage: (message) => state.messages.push(structuredClone(message)),
    popMessage: () => state.messages.pop(),
    replaceMessage: (at, message) => (state.messages[at] = structuredClone(message)),
  };
  const seen = { posts: [], called: [], finishes: [] };
  const client = new (class extends sdk.AbstractChat {})({
    id,
    state,
    transport: new sdk.DefaultChatTransport({
      api,
      headers,
      body,
      prepareReconnectToStreamRequest: finished ? () => ({ api: `${api}/${id}/stream?finished=true` }) : undefined,
      fetch(url, init) {
        if (init.body && seen.posts.push(JSON.parse(init.body)) > 10) throw new Error("The client resends for ever.");
        return fetch(url, init);
      },
    }),
    sendAutomaticallyWhen: (now) =>
      sdk.lastAssistantMessageIsCompleteWithApprovalResponses(now) || sdk.lastAssistantMessageIsCompleteWithToolCalls(now),
    onToolCall({ toolCall: { toolName: tool, toolCallId, input } }) {
      seen.called.push([tool, input]);
      if (tool in results) client.addToolOutput({ tool, toolCallId, output: results[tool] });
    },
    onFinish: ({ finishReason }) => seen.finishes.push(finishReason ?? null),
  });
  client.look = async () => {
    const { messages, status, error } = structuredClone({ messages: state.messages, status: state.status, error: state.error });
    const counts = structuredClone(seen);
    const checked = messages.length ? await sdk.safeValidateUIMessages({ messages }) : {};
    return { ...counts, messages, status, error: error?.message, invalid: checked.error?.message };
  };
  return client;
}

function agent({ url, headers, id, messages }) {
  const client = new HttpAgent({ url, headers, threadId: id, initialMessages: messages });
  let events = [];
  client.runOnce = async (parameters) => {
    events = [];
    await client.runAgent(parameters, { onEvent: ({ event }) => void events.push(event) });
  };
  client.look = () => ({ messages: client.messages, events, warnings: warnings.splice(0) });
  return client;
}

const clients = [];
const makers = { chat, agent };

async function answer({ client, method, args }) {
  return client === null ? clients.push(await makers[method](...args)) - 1 : clients[client][method](...args);
}

for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  answer(request)
    .then((value) => ({ value }), (error) => ({ error: error.message }))
    .then((reply) => console.log(JSON.stringify({ id: request.id, ...reply })));
}
process.exit();
