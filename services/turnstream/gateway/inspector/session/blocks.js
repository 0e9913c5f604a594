// The parts of a message: text, images, thinking, files and tool calls.

import { link, linkWith } from "../core/address.js";
import { h } from "../core/dom.js";
import { clip, count, duration, joined, size } from "../core/format.js";
import { mayBrowse, seesLog } from "../core/grant.js";
import { json, stringify } from "../core/json.js";

const PREVIEW_CHARS = 200;
const MAX_NESTED = 50;

const AWAITED = { question: "an answer", agent: "the sub-agent", client: "the client" };

export function block(content) {
  const { type, text, thinking, redacted, data, mimeType } = content;
  switch (type) {
    case "text":
      return h("div.text", clip(text));
    case "image":
      return h("img", { src: `data:${mimeType};base64,${data}`, alt: `An image (${mimeType})` });
    case "thinking": {
      const thought = redacted ? "Withheld by the provider." : thinking;
      const summary = h("summary", h("b", "Thinking"), h("span.preview", thought.slice(0, PREVIEW_CHARS)));
      return h("details.thinking", summary, h("div.text", clip(thought)));
    }
    case "hidden":
      return undefined;
    default: // A type that is newer than this page.
      return h("details.unknown", h("summary", h("b", type)), json(content));
  }
}

/** One in the workspace is previewed there. Another can only be saved: opened here, it could run a script. */
export function file({ name, mimeType, data, path, size: bytes = atob(data).length }) {
  const isInWorkspace = path && (seesLog() || !data);
  const target = isInWorkspace
    ? { href: linkWith({ tab: "files", file: path }), "data-show": "log" }
    : { href: `data:application/octet-stream;base64,${data}`, download: name ?? "file" };
  return h("a.file", target, h("b.preview", name ?? "File"), h("span", joined(mimeType, size(bytes))));
}

export const unstarted = ({ name, written, arguments: args }) => ({ name, written, args, nested: [], unstarted: true });

export function toolCall(call) {
  const { name, written, args, nested, approval, wait, waitEnd, progress, end } = call;
  const [state, label] = stateOf(call);
  const ranWith = end?.args ?? approval?.args;
  const isChanged = Boolean(end?.args ?? (approval?.decision && approval.args));
  const result = end?.result ?? progress?.partialResult;
  const content = result?.content ?? [];
  const texts = content.filter(({ type }) => type === "text").map(({ text }) => text);
  const [said] = texts;
  const childId = wait?.childId ?? result?.details?.childId;
  const script = name === "run_code" && !isChanged && typeof args?.code === "string" ? args.code.trim() : undefined;
  const asked = script ?? written ?? (args ? stringify(isChanged ? ranWith : args) : "");
  const summary = h(
    "summary",
    h("b", name),
    h("code.preview", asked.slice(0, PREVIEW_CHARS)),
    h(
      "span.verdict",
      joined(isChanged && "edited", by(approval?.decision, approval), by(waitEnd?.reason, waitEnd), label),
    ),
    said && h("span.preview.said", said.slice(0, PREVIEW_CHARS)),
  );
  const parts = [
    isChanged && [h("h3", "Ran with"), json(ranWith)],
    (written || args) && [
      h("h3", isChanged ? "The model asked for" : script ? "Script" : "Arguments"),
      script || written ? h("pre", clip(script ?? written)) : json(args),
    ],
    said && [h("h3", end ? "Result" : "Progress"), texts.map((text) => h("pre", clip(text)))],
    end?.result?.details !== undefined && [h("h3", "Details"), json(end.result.details)],
  ];
  return h(
    "div.call",
    { "data-state": state },
    h("details", summary, h("div.parts", parts)),
    typeof childId === "string" && mayBrowse() && h("a.child", { href: link(childId) }, "Open the sub-agent's session"),
    nested.length && nestedCalls(nested),
    content.filter(({ type }) => type !== "text").map(block),
  );
}

/** A script can make thousands. Of the older ones, those that have not succeeded matter most. */
function nestedCalls(calls) {
  const troubled = calls.slice(0, -MAX_NESTED).filter(({ end }) => !end || end.isError);
  const shown = [...troubled.slice(-MAX_NESTED), ...calls.slice(-MAX_NESTED)];
  const left = calls.length - shown.length;
  return h("div.nested", left && h("p.faint", `${count(left, "earlier call")}, in the log`), shown.map(toolCall));
}

function stateOf({ unstarted, approval, wait, waitEnd, end }) {
  if (end?.isError) return ["failed", "failed"];
  if (end) return ["done", end.durationMs === undefined ? "done" : duration(end.durationMs)];
  if (approval && !approval.decision) return ["waiting", "awaiting approval"];
  if (wait && !waitEnd) return ["waiting", `awaiting ${AWAITED[wait.kind] ?? "its result"}`];
  return unstarted ? ["unstarted", "not started"] : ["running", "running"];
}

const by = (ending, event) => (event?.actor ? `${ending} by ${event.actor}` : ending !== "resolved" && ending);
