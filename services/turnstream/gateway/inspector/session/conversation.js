// Draws the newest items of a conversation, and again only those that change.

import { link, linkWith } from "../core/address.js";
import { button, byId, h, patch } from "../core/dom.js";
import { clip, clock, costOf, count, dateAndTime, duration, joined, rating } from "../core/format.js";
import { may, mayBrowse, seesLog } from "../core/grant.js";
import { json } from "../core/json.js";
import { fileLink } from "../files/files.js";
import { runParts } from "../log/runs.js";
import { block, file, toolCall, unstarted } from "./blocks.js";
import { linkTo, markdown, mayBeMarkdown } from "./markdown.js";

const PAGE_ITEMS = 120;
const PASSAGE_CHARS = 500;

export class ConversationView {
  #limit = PAGE_ITEMS;
  #drawn = new Map();
  /** The seqs of the answers that are shown as they were written, and not as Markdown. */
  #exact = new Set();
  #wholeRun;
  hasHidden = false;

  /** `wholeRun(id)` looks up a run whose beginning is not among the loaded events. */
  constructor(wholeRun) {
    this.#wholeRun = wholeRun;
    byId("conversation").replaceChildren();
    byId("reader").scrollTop = 0;
  }

  showMore() {
    this.#limit += PAGE_ITEMS;
  }

  toggleExact(seq) {
    if (!this.#exact.delete(seq)) this.#exact.add(seq);
  }

  /** `withheld` are the `context_withheld` events in force. The item at `soughtSeq` is drawn, however old it is. */
  draw(items, withheld = [], soughtSeq = undefined) {
    const soughtAt = soughtSeq ? items.findIndex(({ seq }) => seq === soughtSeq) : -1;
    if (soughtAt >= 0) this.#limit = Math.max(this.#limit, items.length - soughtAt);
    const parent = byId("conversation");
    const drawn = new Map();
    const surroundings = joined(location.hash, mayBrowse(), [...this.#exact].join(), ...withheld.map(({ seq }) => seq));
    let next = null;
    for (const item of items.slice(-this.#limit).reverse()) {
      const key = `${item.seq}/${item.kind}`;
      const old = this.#drawn.get(key);
      const node = old?.node ?? parent.insertBefore(h("article"), next);
      const isCurrent = old?.version === item.version && old.surroundings === surroundings && !old.isPending;
      if (!isCurrent) {
        const how = { wholeRun: this.#wholeRun, isExact: this.#exact.has(item.seq) };
        const content = [VIEWS[item.kind](item, how), withheldSigns(item, withheld)];
        patch(node, h(`article.${item.kind}`, { "data-key": key, "data-left-behind": item.leftBehind }, content));
      }
      const isPending = !isCurrent && node.querySelector("[data-pending]");
      drawn.set(key, { node, version: item.version, surroundings, isPending });
      next = node;
    }
    for (const [key, { node }] of this.#drawn) if (!drawn.has(key)) node.remove();
    this.#drawn = drawn;
    this.hasHidden = items.length > this.#limit;
  }
}

/** Each source once, with the passages that were quoted from it. */
function sources({ content }) {
  const cited = content.flatMap(({ citations }) => citations ?? []);
  const source = (citations) => {
    const [{ url, title }] = citations;
    const passages = new Set(citations.map(({ text }) => text).filter(Boolean));
    const quotes = [...passages].map((text) => h("q", clip(text, PASSAGE_CHARS)));
    return h("li", url ? linkTo(url, title ?? url) : title, quotes);
  };
  const bySource = Map.groupBy(cited, ({ url, title }) => url ?? title);
  return cited.length && h("ol.sources", { "aria-label": "Sources" }, [...bySource.values()].map(source));
}

function rateButton(inputId, label, score) {
  const attributes = { value: score, "data-key": label, "data-input": inputId, "aria-label": `Rate as ${label}` };
  return button("button.inline", "rate", label, attributes);
}

const VIEWS = {
  user: ({ message, isImported }) => [
    byline(message.actor ?? (message.metadata?.childId ? "Sub-agent" : "User"), message, isImported),
    h("div.bubble", message.content.map(block), message.files?.map(file)),
  ],

  answer({ seq: startSeq, message, firstAsked, continues, calls, isImported, messageSeqs: [seq] }, { isExact }) {
    const isGrowing = message.stopReason === "pending";
    const part = (one, at) => {
      if (one.type === "toolCall") return toolCall(calls.get(one.id) ?? unstarted(one));
      if (one.type !== "text" || isExact) return block(one);
      return markdown(one.text, isGrowing && at === message.content.length - 1);
    };
    const title = "Show exactly what the model was sent for this answer";
    const hasMarkdown = !isGrowing && message.content.some(({ text }) => text && mayBeMarkdown(text));
    const hasRequest = message.requestHash && may("get_request");
    return [
      (!continues || firstAsked !== message.model) && byline(message.agent, message, isImported),
      message.passedOver?.map(({ model, errorMessage }) => h("p.fallback", `${model} failed: ${clip(errorMessage)}`)),
      h("div.blocks", { "aria-busy": String(isGrowing) }, message.content.map(part)),
      ...(message.providerSteps ?? []).map(({ name, data }) =>
        h("details.unknown", h("summary", h("b", `Provider: ${name}`)), json(data)),
      ),
      sources(message),
      message.incomplete === "refused" && h("p.problem", "The model refused."),
      message.stopReason === "length" && h("p.problem", "Cut off by the output limit."),
      message.errorMessage && h("p.problem", clip(message.errorMessage)),
      hasMarkdown &&
        button("button.inline", "exact", "Exact text", { value: startSeq, "aria-pressed": String(isExact) }),
      hasRequest &&
        button("button.inline", "request", "Request", { value: seq, "data-hash": message.requestHash, title }),
    ];
  },

  output: ({ output }) => [h("h3", "Output"), json(output, { whole: true })],

  shell({ command, output, finished, cancelled, truncated, exitCode }) {
    const verdict = !finished ? "running" : cancelled ? "cancelled" : `exit ${exitCode}`;
    return [
      h("header", h("code", `$ ${clip(command)}`), h("span", verdict, truncated && ", truncated")),
      output && h("pre", clip(output)),
    ];
  },

  note({ seq, tone, text, body, point, file: path }) {
    if (path) return h("p", text, " ", seesLog() ? fileLink(path, seq, path) : path);
    if (body) return h("details", h("summary", { "data-tone": tone }, text), h("div.text", clip(body)));
    const place = point && `${point.sessionId} #${point.seq}`;
    const target = point && mayBrowse() ? h("a", { href: link(point.sessionId, point.seq) }, place) : place;
    return h("p", { "data-tone": tone }, clip(text), " ", target);
  },

  settled({ seq, run, inputIds, ratings }, { wholeRun }) {
    const whole = run.isWhole ? run : wholeRun(run.id);
    const tokens = whole?.usage.totalTokens && `${count(whole.usage.totalTokens, "token")} (${runParts(whole)})`;
    const took = whole && duration(whole.endedAt - whole.beganAt);
    const inputId = may("rate") && inputIds.at(-1);
    return [
      h("span", { "data-pending": !whole }, joined(run.outcome, took, tokens, whole && costOf(whole.usage))),
      seesLog() && h("a", { href: linkWith({ seq, tab: "run" }), "data-show": "log" }, "Waterfall"),
      h("a", { href: linkWith({ seq }), title: "Show the session at this point" }, `#${seq}`),
      inputId && [rateButton(inputId, "Good", 1), rateButton(inputId, "Bad", -1)],
      ratings.size && h("b.ratings", joined(...[...ratings.values()].map(rating))),
    ];
  },
};

function byline(speaker, { model, agentVersion, timestamp }, isImported) {
  // A history does not say when its messages were written, and seldom by which model.
  if (isImported) return h("header.byline", h("b", speaker), h("span", "imported"));
  const time = h("time", { title: dateAndTime(timestamp) }, clock(timestamp));
  const version = agentVersion && h("span.version", `version ${agentVersion}`);
  return h("header.byline", h("b", speaker), version, model && h("span", model), time);
}

const WITHHELD_PARTS = { images: "Images withheld", files: "Files withheld", thinking: "Thinking withheld" };

const withheldSigns = ({ messageSeqs }, withheld) =>
  withheld
    .filter(({ seqs }) => seqs.some((seq) => messageSeqs.includes(seq)))
    .map(({ what, model, errorMessage }) =>
      h("p.withheld", { title: errorMessage }, `${WITHHELD_PARTS[what] ?? "Withheld"} from ${model}, which refused it`),
    );
