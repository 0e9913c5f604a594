import { useChat } from "@ai-sdk/react";
import { generateId } from "ai";
import { useEffect, useRef, useState, useSyncExternalStore } from "react";
import { createRoot } from "react-dom/client";
import { Conversation, isUnfinished, openApprovals } from "./conversation.js";
import { Parts, RatingButtons } from "./parts.jsx";

function Page({ id }) {
  const [conversation] = useState(() => new Conversation(id));
  const { messages, status } = useChat({ chat: conversation.chat });
  const state = useSyncExternalStore(conversation.subscribe, () => conversation.state);
  useEffect(() => {
    conversation.refresh();
    return () => void conversation.close();
  }, [conversation]);

  const log = useRef();
  const [isReadingFiles, setReadingFiles] = useState(false);
  const busy = status === "submitted" || status === "streaming";
  const last = messages.at(-1);
  const unsent = state.unsent.filter((one) => !messages.some((message) => message.id === one.id));

  async function send(event) {
    event.preventDefault();
    const form = event.target;
    const text = form.message.value.trim();
    if (!text && !form.files.files.length) return;
    setReadingFiles(true);
    if (await conversation.write(text, form.files.files)) form.reset();
    setReadingFiles(false);
    form.message.focus();
    log.current.scrollTop = 0; // The log is laid out from its end.
  }

  return (
    <>
      <div className="log" role="log" aria-label="Chat" aria-busy={busy} tabIndex={0} ref={log}>
        <div>
          {!state.loaded && !state.trouble && <p>Loading…</p>}
          {state.before > 0 && (
            <button disabled={status === "submitted"} onClick={conversation.showEarlier}>Earlier messages</button>
          )}
          {messages.map((message) => (
            <article key={message.id} className={message.role}>
              <Parts parts={message.parts} conversation={conversation} />
              {state.unsent.some((one) => one.id === message.id) && <p><small>Sending…</small></p>}
            </article>
          ))}
          {last?.role === "assistant" && !busy && !isUnfinished(last) && !openApprovals(last).length && (
            <RatingButtons message={last} conversation={conversation} />
          )}
          {unsent.map((message) => (
            <article key={message.id} className="user">
              <Parts parts={message.parts} />
              <p className="mark">
                Not sent. <button disabled={busy} onClick={() => conversation.send(message)}>Resend</button>{" "}
                <button onClick={() => conversation.discard(message)}>Discard</button>
              </p>
            </article>
          ))}
        </div>
      </div>
      {state.notice && <p role="alert">{state.notice}</p>}
      {state.trouble && (
        <p role="alert">
          {state.loaded ? "The chat may be out of date." : "The chat could not be loaded."} {state.trouble}{" "}
          <button onClick={conversation.refresh}>Try again</button>
        </p>
      )}
      <form onSubmit={send}>
        <input name="message" aria-label="Message" placeholder='call refund {"order": 7}' autoComplete="off" />
        <input name="files" aria-label="Files" type="file" multiple />
        <button disabled={busy || isReadingFiles || !state.loaded}>Send</button>
        <button type="button" disabled={!busy && !messages.some(isUnfinished)} onClick={conversation.stop}>Stop</button>
      </form>
    </>
  );
}

// The chat's id is in the address, so a reload or a link comes back to the same chat.
function chatId() {
  if (!location.hash) history.replaceState(null, "", `#${generateId()}`);
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return location.hash.slice(1); // It has a % that stands for itself.
  }
}

const root = createRoot(document.querySelector("main"));
const show = () => root.render(<Page key={chatId()} id={chatId()} />);
addEventListener("hashchange", show);
show();
