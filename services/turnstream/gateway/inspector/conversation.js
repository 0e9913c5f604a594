// Draws the newest items of a conversation, and again only those that change.

import { byId, clip, clock, count, dateAndTime, duration, h, json, link, patch } from "./dom.js";

const PAGE_ITEMS = 120;
const PREVIEW_CHARS = 200;

export class ConversationView {
  #limit = PAGE_ITEMS;
  #drawn = new Map();
  #sessionId;
  hasHidden = false;

  constructor(sessionId) {
    this.#sessionId = sessionId;
    byId("conversation").replaceChildren();
    byId("reader").scrollTop = 0;
  }

  showMore() {
    this.#limit += PAGE_ITEMS;
  }

  draw(items) {
    const parent = byId("conversation");
    const drawn = new Map();
    let next = null;
    for (const item of items.slice(-this.#limit).reverse()) {
      const old = this.#drawn.get(item.seq);
      const node = old?.node ?? parent.insertBefore(h("article"), next);
      if (old?.version !== item.version) {
        const content = VIEWS[item.kind](item, this.#sessionId);
        patch(node, h(`article.${item.kind}`, { "data-left-behind": item.leftBehind }, content));
      }
      drawn.set(item.seq, { node, version: item.version });
      next = node;
    }
    for (const [seq, { node }] of this.#drawn) if (!drawn.has(seq)) node.remove();
    this.#drawn = drawn;
    this.hasHidden = items.length > this.#limit;
  }
}

const VIEWS = {
  user: ({ message }) => [byline(message.actor ?? "User", message), h("div.bubble", message.content.map(block))],

  answer({ message, continues, calls }) {
    const streaming = message.stopReason === "pending";
    return [
      !continues && byline(message.agent, message),
      h(
        "div.blocks",
        { "aria-busy": String(streaming) },
        message.content.map((one) =>
          one.type === "toolCall" ? toolCall(calls.get(one.id) ?? unstarted(one)) : block(one),
        ),
      ),
      message.stopReason === "length" && h("p.problem", "Cut off by the output limit."),
      message.errorMessage && h("p.problem", clip(message.errorMessage)),
    ];
  },

  shell({ command, output, finished, cancelled, truncated, exitCode }) {
    const verdict = !finished ? "running" : cancelled ? "cancelled" : `exit ${exitCode}`;
    return [
      h("header", h("code", `$ ${clip(command)}`), h("span", verdict, truncated && ", truncated")),
      output && h("pre", clip(output)),
    ];
  },

  note({ tone, text, body, point, action }) {
    const target = point && h("a", { href: link(point.sessionId, point.seq) }, `${point.sessionId} #${point.seq}`);
    if (!body) return h("p", { "data-tone": tone }, clip(text), " ", target);
    const button = action && h("button.quiet", { "data-action": action.name }, action.label);
    return h("details", h("summary", { "data-tone": tone }, text), h("div.text", clip(body)), button);
  },

  settled({ event, elapsedMs, tokens }, sessionId) {
    const facts = [event.outcome, elapsedMs && duration(elapsedMs), tokens && count(tokens, "token")];
    const title = "Show the session at this point";
    return [facts.filter(Boolean).join(" · "), h("a", { href: link(sessionId, event.seq), title }, `#${event.seq}`)];
  },
};

function byline(speaker, { model, timestamp }) {
  const time = h("time", { title: dateAndTime(timestamp) }, clock(timestamp));
  return h("header.byline", h("b", speaker), model && h("span", model), time);
}

function block(content) {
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
    default: // A type that is newer than this page.
      return h("details.unknown", h("summary", h("b", type)), json(content));
  }
}

const unstarted = ({ name, written, arguments: args }) => ({ name, written, args, nested: [], unstarted: true });

function toolCall(call) {
  const { name, written, args = {}, nested, approval, progress, end } = call;
  const [state, label] = stateOf(call);
  const content = (end?.result ?? progress?.partialResult)?.content ?? [];
  const texts = content.filter(({ type }) => type === "text").map(({ text }) => text);
  const [said] = texts;
  const summary = h(
    "summary",
    h("b", name),
    h("code.preview", (written ?? JSON.stringify(args)).slice(0, PREVIEW_CHARS)),
    h("span.verdict", decisionOf(approval), label),
    said && h("span.preview.said", said.slice(0, PREVIEW_CHARS)),
  );
  const parts = [
    [h("h3", "Arguments"), written ? h("pre", clip(written)) : json(args)],
    said && [h("h3", end ? "Result" : "Progress"), texts.map((text) => h("pre", clip(text)))],
    end?.result.details !== undefined && [h("h3", "Details"), json(end.result.details)],
  ];
  return h(
    "div.call",
    { "data-state": state },
    h("details", summary, h("div.parts", parts)),
    nested.length && h("div.nested", nested.map(toolCall)),
    content.filter(({ type }) => type !== "text").map(block),
  );
}

function stateOf({ unstarted, approval, end }) {
  if (end?.isError) return ["failed", "failed"];
  if (end) return ["done", end.durationMs === undefined ? "done" : duration(end.durationMs)];
  if (approval && !approval.decision) return ["waiting", "awaiting approval"];
  return unstarted ? ["unstarted", "not started"] : ["running", "running"];
}

const decisionOf = ({ decision, actor } = {}) => decision && `${decision}${actor ? ` by ${actor}` : ""} · `;
