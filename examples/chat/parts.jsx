// How each part of a message is shown. To show another type of part, add it to PARTS.
import { getToolName, isToolUIPart } from "ai";
import { useState } from "react";
import { save } from "./conversation.js";

const INCOMPLETE = {
  stopped: "This answer was stopped.",
  failed: "This answer failed.",
  length: "This answer was cut off, because it was too long.",
  refused: "The model refused to go on.",
  empty: "The model gave no answer.",
};

const CALL_STATES = {
  "input-streaming": "Preparing",
  "input-available": "Running",
  "approval-requested": "Needs your approval",
  "approval-responded": "Decided",
  "output-available": "Done",
  "output-error": "Failed",
  "output-denied": "Not run",
};

const PARTS = {
  text: ({ part }) => <p>{part.text}</p>,
  file: FilePart,
  "source-url": ({ part }) => (
    <a className="chip" href={part.url} target="_blank" rel="noreferrer">Source: {part.title ?? part.url}</a>
  ),
  "source-document": ({ part }) => <span className="chip">Source: {part.title}</span>,
  "steering-message": ({ part }) => <blockquote><Parts parts={part.parts} /></blockquote>,
  "data-error": ({ part }) => <p className="mark">{part.data}</p>,
  "data-incomplete": ({ part }) => <p className="mark">{INCOMPLETE[part.data] ?? "This answer is not complete."}</p>,
  "data-rating": ({ part }) => <p><small>You rated this answer {part.data.score > 0 ? "good" : "bad"}.</small></p>,
  "data-stale": () => <p className="more" role="img" aria-label="More is to come" />,
};

export function Parts({ parts, conversation }) {
  return parts.map((part, at) => {
    const Part = isToolUIPart(part) ? Call : PARTS[part.type];
    return Part && <Part key={at} part={part} conversation={conversation} />;
  });
}

function FilePart({ part }) {
  const [failed, setFailed] = useState(false);
  const name = part.filename ?? part.providerMetadata?.turnstream?.filename ?? "file";
  const isImage = part.mediaType.startsWith("image/");
  const isStored = !part.url.startsWith("data:");
  const download = (event) => {
    event.preventDefault();
    save(part.url, name).then(() => setFailed(false), () => setFailed(true));
  };
  return (
    <>
      {isImage && <img src={part.url} alt={name} />}
      {(isStored || !isImage) && (
        <a className="chip" href={part.url} download={name} onClick={isStored ? download : undefined}>{name}</a>
      )}
      {failed && <p className="mark">The file could not be fetched.</p>}
    </>
  );
}

export function RatingButtons({ message, conversation }) {
  return (
    <p>
      <button onClick={() => conversation.rate(message, 1)}>Good answer</button>{" "}
      <button onClick={() => conversation.rate(message, -1)}>Bad answer</button>
    </p>
  );
}

function Call({ part, conversation }) {
  const { state, approval } = part;
  const asks = state === "approval-requested";
  const why = asks ? approval.requestReason : approval?.reason;
  // The second click of a double one could land on the next call's button.
  const decide = (approved) => (click) => click.detail < 2 && conversation.decide(approval.id, approved);
  return (
    <div className="call">
      <code>{getToolName(part)} {JSON.stringify(part.input)}</code> <b>{CALL_STATES[state]}</b>
      {why && <p>{why}</p>}
      {asks && (
        <p>
          <button onClick={decide(true)}>Approve</button>{" "}
          <button onClick={decide(false)}>Deny</button>
        </p>
      )}
    </div>
  );
}
