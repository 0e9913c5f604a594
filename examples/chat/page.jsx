import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport, isToolUIPart, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";
import { useRef, useState } from "react";
import { createRoot } from "react-dom/client";

// The chat's id is in the address, so a reload comes back to the same chat.
location.hash ||= crypto.randomUUID();
const id = location.hash.slice(1);

const login = async () => (await fetch("/token", { method: "POST" })).json();
const headers = async () => ({ Authorization: `Bearer ${(await login()).token}` });
const { api } = await login();

async function loadPage(before) {
  const response = await fetch(`${api}/${id}/messages${before ? `?before=${before}` : ""}`, { headers: await headers() });
  return { messages: await response.json(), before: response.headers.get("Turnstream-Before") };
}
const latest = await loadPage();

const transport = new DefaultChatTransport({
  api,
  headers,
  // With finished=true, an answer that ended while the page was away is sent too.
  prepareReconnectToStreamRequest: () => ({ api: `${api}/${id}/stream?finished=true` }),
});

function Chat() {
  const cutOff = useRef(false);
  const chat = useChat({
    id,
    transport,
    messages: latest.messages,
    resume: true,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
    // If a gateway stops or dies in the middle of an answer, ask for the answer again until it has come.
    onError: () => cutOff.current && setTimeout(chat.resumeStream, 1000),
    onFinish({ isDisconnect, message }) {
      cutOff.current = isDisconnect || message.parts.some((part) => part.type === "data-stale");
      if (cutOff.current) setTimeout(chat.resumeStream, 1000);
    },
  });
  const busy = chat.status === "submitted" || chat.status === "streaming";

  const [before, setBefore] = useState(latest.before);
  async function showEarlier() {
    setBefore(null);
    const page = await loadPage(before);
    chat.setMessages((messages) => [...page.messages, ...messages]);
    setBefore(page.before);
  }

  function send(event) {
    event.preventDefault();
    chat.sendMessage({ text: event.target.message.value });
    event.target.reset();
  }

  // chat.stop() would only close the connection, and the agent would go on.
  const stop = async () => fetch(`${api}/${id}/stop`, { method: "POST", headers: await headers() });

  return (
    <>
      {before && <button onClick={showEarlier}>Earlier messages</button>}
      {chat.messages.map((message) => (
        <article key={message.id} className={message.role}>
          {message.parts.map((part, at) => (
            <Part key={at} part={part} decide={chat.addToolApprovalResponse} />
          ))}
        </article>
      ))}
      {chat.error && <p role="alert">{chat.error.message}</p>}
      <form onSubmit={send}>
        <input name="message" aria-label="Message" placeholder='call refund {"order": 7}' autoComplete="off" required />
        <button disabled={busy}>Send</button>
        <button type="button" disabled={!busy} onClick={stop}>Stop</button>
      </form>
    </>
  );
}

function Part({ part, decide }) {
  if (part.type === "text") return <div>{part.text}</div>;
  if (!isToolUIPart(part)) return null;
  return (
    <div>
      <code>{part.type.slice("tool-".length)} {JSON.stringify(part.input)}: {part.state}</code>{" "}
      {part.state === "approval-requested" && (
        <>
          <button onClick={() => decide({ id: part.approval.id, approved: true })}>Approve</button>{" "}
          <button onClick={() => decide({ id: part.approval.id, approved: false })}>Deny</button>
        </>
      )}
    </div>
  );
}

createRoot(document.querySelector("main")).render(<Chat />);
