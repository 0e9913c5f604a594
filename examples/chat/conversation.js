// Everything that talks to the gateway. The server's copy of the chat is the true one: after each request, and after
// any failure, the page loads it again, and follows each answer that is still under way.
import { Chat } from "@ai-sdk/react";
import { DefaultChatTransport, convertFileListToFileUIParts, generateId } from "ai";

const MAX_PAUSE_MS = 5000;
const RECHECK_MS = 10_000;

/** The gateway marks each copy of an answer that has more to come. */
export const isUnfinished = (message) => message.parts.some((part) => part.type === "data-stale");

/** The ids of the approvals that an answer waits for. */
export const openApprovals = (message) =>
  message.parts.filter((part) => part.state === "approval-requested").map((part) => part.approval.id);

const scoreOf = (message) => message.parts.find((part) => part.type === "data-rating")?.data.score;

async function fetchOk(url, init) {
  const response = await fetch(url, init);
  if (!response.ok) throw new Error((await response.text()) || `The server replied with ${response.status}.`);
  return response;
}

/** A request to a route of the agent, or to a link that it gave, with a fresh token. */
async function request(path, init = {}) {
  const { api, token } = await (await fetchOk("/token", { method: "POST" })).json();
  const headers = new Headers(init.headers);
  headers.set("Authorization", `Bearer ${token}`);
  const isLink = URL.canParse(path) && new URL(path).origin === new URL(api).origin;
  return fetchOk(isLink ? path : api + path, { ...init, headers });
}

/** Save a file. Its link works by itself too, but it expires soon after the chat was loaded. */
export async function save(link, name) {
  const href = URL.createObjectURL(new Blob([await (await request(link)).blob()], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const explain = (error) => (error instanceof TypeError ? "The server cannot be reached." : error.message);

export class Conversation {
  #path;
  #listeners = new Set();
  #turn = 0; // Each action takes a new turn, which ends the loading and following that the last one began.
  #accepted = 0; // How many posts the gateway has accepted.
  #reach; // Pages are loaded until their `before` is this or less, so new messages push no old ones out of sight.
  #wasDone; // Says whether the server's messages show that the action that failed last has taken effect after all.

  constructor(id) {
    this.#path = `/${encodeURIComponent(id)}`;
    const transport = new DefaultChatTransport({
      api: "",
      prepareReconnectToStreamRequest: () => ({ api: `${this.#path}/stream` }),
      // The server has the history, so only the message that is new, or that holds a decision, is posted.
      prepareSendMessagesRequest: ({ messages, messageId }) => ({
        body: { id, messages: [messages.find((message) => message.id === messageId) ?? messages.at(-1)] },
      }),
      fetch: async (path, init) => {
        const response = await request(path, init);
        if (init.method === "POST") {
          this.#accepted += 1;
          this.discard(this.chat.lastMessage);
        }
        return response;
      },
    });
    this.chat = new Chat({ id, transport });
    // `trouble` is why the chat is not up to date, and `notice` is why the user's last action failed.
    const unsent = JSON.parse(sessionStorage.getItem(this.#path) ?? "[]");
    this.state = { loaded: false, before: 0, unsent, trouble: null, notice: null };
  }

  subscribe = (listener) => {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  };

  /** Load the chat and follow its answers, until nothing more is to come. */
  refresh = async () => {
    const turn = await this.close();
    for (let pause = 250; turn === this.#turn; ) {
      try {
        const page = await this.#loadShown();
        if (turn !== this.#turn) return;
        this.#show(page);
        if (!page.messages.some(isUnfinished)) return this.#recheckLater(turn);
        await this.chat.resumeStream();
        if (this.chat.error && this.chat.messages.some(isUnfinished)) throw this.chat.error;
        pause = 250;
      } catch (error) {
        if (turn === this.#turn) this.#set({ trouble: explain(error) });
        pause = Math.min(2 * pause, MAX_PAUSE_MS);
      }
      await new Promise((done) => setTimeout(done, pause));
    }
  };

  /** Stop listening. The agent goes on. */
  close = async () => {
    const turn = ++this.#turn;
    await this.chat.stop();
    return turn;
  };

  /** Resolves to whether the message is now kept here, so that the form can be emptied. */
  write = async (text, files) => {
    const attached = await convertFileListToFileUIParts(files).catch(() => null);
    if (!attached) {
      this.#fail("A file could not be read. Choose it again.");
      return false;
    }
    const message = { id: generateId(), role: "user", parts: [...attached, ...(text ? [{ type: "text", text }] : [])] };
    this.#keepUnsent([...this.state.unsent, message]);
    this.send(message);
    return true;
  };

  /** A message keeps its id, so it is answered once however often it is sent. */
  send = (message) =>
    this.#post({
      failure: "Your message was not sent.",
      wasDone: (messages) => messages.some(({ id }) => id === message.id),
      action: () => this.chat.sendMessage(message),
      undo: () => (this.chat.messages = this.chat.messages.filter(({ id }) => id !== message.id)),
    });

  /** Take a message off the list of those that were not sent. */
  discard = (message) => {
    this.#keepUnsent(this.state.unsent.filter(({ id }) => id !== message.id));
    this.#set({ notice: null });
  };

  decide = (id, approved) => {
    const undecided = this.chat.messages;
    return this.#post({
      failure: "Your decision was not sent.",
      wasDone: (messages) => !messages.flatMap(openApprovals).includes(id),
      action: async () => {
        await this.chat.addToolApprovalResponse({ id, approved });
        await this.chat.sendMessage();
      },
      undo: () => (this.chat.messages = undecided),
    });
  };

  stop = () => {
    const wasDone = (messages) => !messages.some(isUnfinished);
    return this.#ask("stop", {}, { failure: "The answer was not stopped.", wasDone });
  };

  rate = ({ id: messageId }, score) => {
    const wasDone = (messages) => messages.some((one) => one.id === messageId && scoreOf(one) === score);
    return this.#ask("rate", { messageId, score }, { failure: "Your rating was not sent.", wasDone });
  };

  showEarlier = () => {
    this.#reach = this.state.before - 1;
    return this.refresh();
  };

  /** An action that is one plain request. */
  async #ask(route, fields, { failure, wasDone }) {
    this.#set({ notice: null });
    const init = { method: "POST", body: JSON.stringify(fields), headers: { "Content-Type": "application/json" } };
    await request(`${this.#path}/${route}`, init).catch((error) => this.#fail(`${failure} ${explain(error)}`, wasDone));
    // Meanwhile the user may have left this chat, or sent a message, whose request a refresh would cancel.
    if (this.#listeners.size && this.chat.status !== "submitted") await this.refresh();
  }

  /** An action to which the gateway replies with an answer. The SDK shows it at once, so a failure must undo it. */
  async #post({ action, undo, failure, wasDone }) {
    const turn = await this.close();
    const accepted = this.#accepted;
    this.#set({ notice: null, trouble: null });
    await action();
    const wasAccepted = this.#accepted > accepted;
    if (!wasAccepted) undo();
    if (turn !== this.#turn) return;
    if (!wasAccepted && this.chat.error) this.#fail(`${failure} ${explain(this.chat.error)}`, wasDone);
    await this.refresh();
  }

  #fail(notice, wasDone) {
    this.#wasDone = wasDone;
    this.#set({ notice });
  }

  async #load(query = "") {
    const response = await request(`${this.#path}/messages${query}`);
    return { messages: await response.json(), before: Number(response.headers.get("Turnstream-Before")) };
  }

  /** Every page that is on show, since any message may have been redacted. */
  async #loadShown() {
    let { messages, before } = await this.#load();
    this.#reach ??= before;
    while (before > this.#reach) {
      const earlier = await this.#load(`?before=${before}`);
      [messages, before] = [[...earlier.messages, ...messages], earlier.before];
    }
    return { messages, before };
  }

  /** An idle chat has no stream that could tell of a change, so a page that is in view asks now and then. */
  #recheckLater(turn) {
    setTimeout(() => {
      if (turn === this.#turn) document.hidden ? this.#recheckLater(turn) : this.refresh();
    }, RECHECK_MS);
  }

  #show({ messages, before }) {
    this.chat.messages = messages;
    this.#set({ loaded: true, trouble: null, before });
    // If only the reply to an action was lost, the server's messages show that it was done.
    this.#keepUnsent(this.state.unsent.filter((one) => !messages.some(({ id }) => id === one.id)));
    if (this.#wasDone?.(messages)) this.#set({ notice: null });
  }

  #keepUnsent(unsent) {
    this.#set({ unsent });
    try {
      sessionStorage.setItem(this.#path, JSON.stringify(unsent));
    } catch {
      // Large files do not fit. They can still be sent again, until the page is reloaded.
    }
  }

  #set(changes) {
    this.state = { ...this.state, ...changes };
    for (const listener of this.#listeners) listener();
  }
}
