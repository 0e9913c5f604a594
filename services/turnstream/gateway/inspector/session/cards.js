// The cards of what waits for a person: approvals, questions and jobs.

import { link } from "../core/address.js";
import { isAimingIn } from "../core/aim.js";
import { write } from "../core/api.js";
import { button, h, render } from "../core/dom.js";
import { draftField, dropDraft, getDraft, setDraft } from "../core/drafts.js";
import { age, clip, dateAndTime, joined, titleOf } from "../core/format.js";
import { actor, may, mayBrowse } from "../core/grant.js";
import { json, parse, stringify } from "../core/json.js";

const LINGER_MS = 4_000;
const MAX_CARDS = 200;

/** By its id, each card that is shown: its `wait` and `session`, and later its `verdict` and `endedAt`. */
const shown = new Map();
let drawn = {};

/** Each `wait` for a person in this state, with its `session` and the `id` of its card. */
export function waitsOf(session) {
  const { sessionId, spawnedBy, pendingApprovals, waits = [] } = session;
  // A sub-agent's wait is the same one in its ancestors. But an imported copy's is another, though it has the same id.
  const cardId = ({ approvalId, waitId, childId }) =>
    `${childId || spawnedBy ? "" : sessionId}/${approvalId ?? waitId}`;
  return [...pendingApprovals, ...waits.filter(({ kind }) => kind !== "agent")]
    .sort((one, other) => one.seq - other.seq)
    .map((wait) => ({ id: cardId(wait), wait, session }));
}

/**
 * Draws cards so that none moves while it is being aimed at. One that has ended lingers in its place, at the same
 * size, and a new one is added at the free end: the top, if the region `growsUp`.
 */
export class Cards {
  #region;
  #growsUp;

  constructor(region, { growsUp = false } = {}) {
    this.#region = region;
    this.#growsUp = growsUp;
  }

  /** What names each session that has a card. */
  sessionsIn(scope) {
    const sessions = scope === drawn.scope ? [...shown.values()].map(({ session }) => session) : [];
    return [...new Map(sessions.map(({ sessionId, name, key }) => [sessionId, { sessionId, name, key }])).values()];
  }

  /** Another `scope` starts afresh. Until `open` `isComplete`, no card is added or ended. */
  draw(scope, open, { isLive, namesSession = false, isComplete = true }) {
    if (scope !== drawn.scope) {
      shown.clear();
      drawn.region?.replaceChildren(); // Or its fields would later show older text than their drafts have.
      drawn = { scope, region: this.#region };
    }
    const openIds = new Set(open.map(({ id }) => id));
    for (const [id, card] of shown) {
      if (openIds.has(id)) card.endedAt = undefined;
      else if (isComplete) card.endedAt ??= Date.now();
      if (card.endedAt + LINGER_MS < Date.now() && !isAimingIn(this.#region) && !hasUnsentText(card)) forget(id);
    }
    const batch = performance.now();
    for (const one of isComplete ? open : []) {
      if (shown.has(one.id)) Object.assign(shown.get(one.id), one); // A redaction changes what a card asks.
      else if (shown.size < MAX_CARDS) shown.set(one.id, { ...one, batch });
    }
    const cards = [...shown.values()].sort((one, other) => (this.#growsUp ? other.batch - one.batch : 0));
    render(
      this.#region,
      cards.map((card) => view(card, isLive, namesSession)),
    );
    return cards.length;
  }
}

/** Such a card stays after someone else has answered it, until it is dismissed. */
const hasUnsentText = ({ id, verdict }) => !verdict && Boolean(getDraft(`args:${id}`) || getDraft(`reply:${id}`));

function forget(id) {
  shown.delete(id);
  dropDraft(`args:${id}`);
  dropDraft(`reply:${id}`);
}

export function origin(session, time) {
  const { sessionId, name, key, tenant, agent } = session;
  const title = h("a.preview", { href: link(sessionId) }, titleOf(session));
  return h("div.origin", title, h("span.preview", joined(name && key, tenant, agent)), age(time));
}

function view({ id, wait, session, verdict, endedAt }, isLive, namesSession) {
  const kind = wait.approvalId ? "approval" : wait.kind === "question" ? "question" : "job";
  const ending = verdict ?? (endedAt && "No longer waiting");
  const remarks = joined(
    wait.childId && `From ${wait.childId}`,
    wait.expiresAt && `Expires ${dateAndTime(wait.expiresAt)}`,
  );
  const isForBackend = wait.kind === "result" && !mayBrowse();
  const canAnswer = isLive && !isForBackend && may(kind === "approval" ? "approve" : "resolve");
  const { title, body, actions } = KINDS[kind](wait, id, canAnswer);
  const card = h(
    `section.card.${ending ? "ended" : kind}`,
    { "data-key": id, "data-wait": id, "aria-label": `${kind}: ${wait.toolName}` },
    namesSession && origin(session, wait.time),
    h("header", h("b", title), h("span.preview", { title: remarks }, ending || remarks)),
    h("div.body", body),
    canAnswer && h("div.actions", actions),
  );
  if (!ending) return card;
  for (const control of card.querySelectorAll("button")) control.disabled = true;
  for (const field of card.querySelectorAll("textarea")) field.readOnly = true;
  if (hasUnsentText({ id, verdict })) card.querySelector("header").append(button("button.inline", "forget", "Dismiss"));
  return card;
}

const replyField = (id, label) =>
  draftField("textarea.field", `reply:${id}`, { "aria-label": label, placeholder: label });

const argumentsOf = (args) => (args ? json(args, { whole: true }) : h("p.faint", "This token hides the arguments."));

const KINDS = {
  approval({ toolName, args, reason }, id) {
    const isEdited = getDraft(`args:${id}`) !== undefined;
    const editor = { "aria-label": "Arguments", spellcheck: "false" };
    return {
      title: ["Allow ", h("code", toolName), "?"],
      body: [
        reason && h("p", clip(reason)),
        isEdited ? draftField("textarea.field.code", `args:${id}`, editor) : argumentsOf(args),
      ],
      actions: [
        replyField(id, "Reason (optional)"),
        isEdited && button("button.quiet", "unedit-args", "Undo edit"),
        !isEdited && args && may("approve", "args") && button("button.quiet", "edit-args", "Edit"),
        button("button", "deny", "Deny"),
        button("button.primary", "approve", "Approve"),
      ],
    };
  },

  question({ args: { question = "", options } = {} }, id, canAnswer) {
    const choice = (text, at) => button("button.choice", "choose", text, { value: text, "data-key": `choice-${at}` });
    const item = (text) => h("li", text);
    return {
      title: "Question",
      body: [h("p.text", clip(question)), !canAnswer && options?.length && h("ul.options", options.map(item))],
      actions: [
        options?.length && h("div.choices", options.map(choice)),
        replyField(id, "Your answer"),
        button("button.primary", "resolve", "Answer"),
      ],
    };
  },

  job: ({ toolName, args, data }, id) => ({
    title: ["Result of ", h("code", toolName)],
    body: [argumentsOf(args), data !== undefined && [h("h3", "Data"), json(data)]],
    actions: [
      replyField(id, "The result"),
      button("button", "fail", "Fail"),
      button("button.primary", "resolve", "Resolve"),
    ],
  }),
};

const idOf = (control) => control.closest("[data-wait]").dataset.wait;

const replyIn = (control) => getDraft(`reply:${idOf(control)}`)?.trim() || undefined;

async function answer(control, command, body, verdict) {
  const card = shown.get(idOf(control));
  const { approvalId, waitId } = card.wait;
  await write(card.session.sessionId, command, { approvalId, waitId, actor: actor(), ...body });
  card.verdict = verdict;
}

function editedArgs(control) {
  const text = getDraft(`args:${idOf(control)}`);
  if (text === undefined) return undefined;
  try {
    const args = parse(text);
    if (text.trimStart().startsWith("{")) return args;
  } catch (error) {
    throw new Error(`Nothing was approved, since the arguments are not JSON. ${error.message}.`);
  }
  throw new Error("Nothing was approved. The arguments must be a JSON object.");
}

function requiredReply(control) {
  if (!replyIn(control)) throw new Error("Write in the field beside the button first.");
  return replyIn(control);
}

export const CARD_BUTTONS = {
  approve: (control) =>
    answer(control, "approve", { allow: true, args: editedArgs(control), reason: replyIn(control) }, "Approved"),
  deny: (control) => answer(control, "approve", { allow: false, reason: replyIn(control) }, "Denied"),
  choose: (control) => answer(control, "resolve", { content: control.value }, "Answered"),
  resolve: (control) => answer(control, "resolve", { content: requiredReply(control) }, "Answered"),
  fail: (control) => answer(control, "resolve", { content: requiredReply(control), isError: true }, "Failed"),
  "edit-args"(control) {
    const id = idOf(control);
    setDraft(`args:${id}`, stringify(shown.get(id).wait.args, 2));
    return { focus: `args:${id}` };
  },
  forget: (control) => forget(idOf(control)),
  "unedit-args": (control) => dropDraft(`args:${idOf(control)}`),
};
