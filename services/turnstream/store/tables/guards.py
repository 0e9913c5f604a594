"""The hooks `before_log` and `post_answer`, for whoever is about to store or publish a text.

They are a user's functions, so only a worker of their agent can run them. Any other process asks one, over core NATS.
"""

from base64 import b64decode, b64encode
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

import msgspec
from cachetools import TTLCache
from msgspec.structs import replace
from nats.aio.msg import Msg

from turnstream.bus import large
from turnstream.bus.core import Bus, NoAnswer
from turnstream.clock import Clock
from turnstream.engine import texts
from turnstream.engine.policy import GUARDS
from turnstream.engine.run.work import worker_agent
from turnstream.engine.state import State
from turnstream.engine.texts import Source
from turnstream.folders.chunks import peeked
from turnstream.protocol.errors import CommandError, ErrorCode
from turnstream.protocol.limits import MAX_GUARDED_FILE_BYTES
from turnstream.protocol.messages import AssistantMessage, File
from turnstream.protocol.replies import AgentInfo
from turnstream.protocol.wire import JsonObject, encode
from turnstream.secrecy import SECRETS
from turnstream.store.names import Names
from turnstream.store.tables.catalog import Catalog

T = TypeVar("T")

RECHECK_MS = 2_000
"""How long a process goes by what it has read of an agent, if it misses the news of a change."""
TIMEOUT_S = 120.0
_MAX_REMEMBERED = 4_096
_SNIFFED_BYTES = 8_192
_HOLDS_TEXT = (b"%PDF-", b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\xff\xfe", b"\xfe\xff")  # PDF, Office, and UTF-16.


class Question(msgspec.Struct, frozen=True):
    """`texts` and `files` for `before_log`, or else an `answer` for `post_answer`."""

    session_id: str
    run_id: str | None
    metadata: JsonObject
    tenant: str | None
    texts: list[tuple[Source, str]] = []
    files: list[bytes] = []
    answer: AssistantMessage | None = None


class NewText(msgspec.Struct, frozen=True):
    """What is to be stored in place of a file. With `is_document`, the file was more than text."""

    data: bytes
    is_document: bool = False


class Verdict(msgspec.Struct, frozen=True):
    """`texts` has one for each that was asked about, or an answer's new text. A file that is fine has None."""

    texts: list[str] = []
    files: list[NewText | None] = []
    refusal: tuple[ErrorCode, str] | None = None


Judge = Callable[[Question], Awaitable[Verdict]]


class _Hosted(NamedTuple):
    hooks: frozenset[str]
    judge: Judge


class Guard:
    """The guards of one session. `hooks` has the names of each agent's, and the session's own agent comes last."""

    def __init__(self, guards: "Guards", state: State, hooks: dict[str, frozenset[str]]) -> None:
        self._guards, self._state, self._hooks = guards, state, hooks

    def __bool__(self) -> bool:
        return any(self._hooks.values())

    def covers(self, state: State) -> bool:
        return not state.agent or state.agent in self._hooks

    def agents_with(self, hook: str) -> list[str]:
        return [agent for agent, hooks in self._hooks.items() if hook in hooks]

    @property
    def before_log(self) -> bool:
        return bool(self.agents_with("before_log"))

    async def value(self, value: T, source: Source, besides: object = None) -> T:
        """The value as it may be stored. What is in `besides` has passed already. Raises CommandError."""
        if not self.before_log:
            return value
        value = SECRETS.remove(value) if SECRETS.any_known else value  # The hook may send the text to a service.
        passed_texts, passed_files = texts.found_in(besides, source)
        passed = {text for _, text in passed_texts}
        all_texts, all_files = texts.found_in(value, source)
        asked, files = [one for one in all_texts if one[1] not in passed], list(set(all_files) - set(passed_files))
        verdict = await self._before_log(asked, [b64decode(data) for data in files])
        new_texts, new_files = (
            dict(zip(asked, verdict.texts, strict=True)),
            dict(zip(files, verdict.files, strict=True)),
        )
        return texts.changed(
            value,
            source,
            lambda source, text: new_texts.get((source, text), text),
            lambda file: _as_text(file, new) if (new := new_files.get(file.data)) else file,
        )

    async def error(self, text: str) -> str:
        """As `value`, for the text of a failure, which has to be logged either way."""
        try:
            return await self.value(text, "error")
        except CommandError:
            return "The cause was withheld, since it did not pass the before_log hook."

    async def leaves_alone(self, asked: Sequence[str], files: Sequence[bytes]) -> bool:
        """Whether these texts and files of a history may be stored as they are. Raises CommandError."""
        verdict = await self._before_log([("history", text) for text in asked], files)
        return verdict.texts == list(asked) and not any(verdict.files)

    async def check_path(self, path: str) -> None:
        """A file is not renamed, since whoever writes it would look for it in vain."""
        if await self.value(path, "file") != path:
            raise CommandError("invalid_request", "The file's path has text that may not be stored. Rename the file.")

    async def file(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        """A file's bytes as they may be stored. A text or a document is held back until all of it has passed."""
        if self.before_log:
            data, chunks = await peeked(SECRETS.remove_from_file(chunks), MAX_GUARDED_FILE_BYTES)
            start, chunks = (data, chunks) if data is not None else await _with_start(chunks)
            if start.startswith(_HOLDS_TEXT) or b"%PDF-" in start[:1_024] or b"\0" not in start[:_SNIFFED_BYTES]:
                yield await self._text_file(data)
                return
        async for chunk in chunks:
            yield chunk

    async def post_answer(self, agent: str, message: AssistantMessage) -> str | None:
        """The answer's new text, if it has one. Raises CommandError."""
        verdict = await self._guards.ask(agent, replace(self._question, answer=message))
        return verdict.texts[0] if verdict.texts else None

    async def _text_file(self, data: bytes | None) -> bytes:
        if data is None:
            limit = f"{MAX_GUARDED_FILE_BYTES:,} bytes"
            raise CommandError("too_large", f"This agent checks texts and documents of up to {limit}. Split the file.")
        [new] = (await self._before_log([], [data])).files
        if new and new.is_document:
            raise CommandError(
                "invalid_request", "The document has text that may not be stored. Take that out, or write it as text."
            )
        return new.data if new else data

    async def _before_log(self, asked: Sequence[tuple[Source, str]], files: Sequence[bytes]) -> Verdict:
        result = Verdict([text for _, text in asked], [None] * len(files))
        for agent in self.agents_with("before_log") if asked or files else ():
            question = replace(
                self._question,
                texts=[(source, text) for (source, _), text in zip(asked, result.texts, strict=True)],
                files=[new.data if new else data for data, new in zip(files, result.files, strict=True)],
            )
            verdict = await self._guards.ask(agent, question)
            both = zip(result.files, verdict.files, strict=True)
            result = Verdict(
                verdict.texts, [replace(old, data=new.data) if old and new else new or old for old, new in both]
            )
        return result

    @property
    def _question(self) -> Question:
        state = self._state
        return Question(state.session_id, state.run.id if state.run else None, state.metadata or {}, state.tenant)


class Guards:
    """Knows which agents have guards, at the cost of one read for each agent in every `RECHECK_MS`."""

    def __init__(self, bus: Bus, names: Names, catalog: Catalog, clock: Clock) -> None:
        self._bus, self._names, self._catalog = bus, names, catalog
        self._registered = TTLCache[str, AgentInfo | None](_MAX_REMEMBERED, RECHECK_MS, clock)
        self._hosted: dict[str, _Hosted] = {}

    async def open(self) -> None:
        self._news = await self._bus.subscribe(self._names.guard_news, self._forget)

    async def close(self) -> None:
        await self._bus.unsubscribe(self._news)

    def host(self, agent: str, hooks: Collection[str], judge: Judge) -> None:
        """This process has the agent's hooks, and so need not ask another."""
        self._hosted[agent] = _Hosted(GUARDS.intersection(hooks), judge)

    def announce(self) -> None:
        """Tell every process that an agent has been registered, perhaps with other guards than before."""
        self._registered.clear()
        self._bus.publish(self._names.guard_news)

    async def registered(self, agent: str, *, fresh: bool = False) -> AgentInfo | None:
        if not fresh and (known := self._registered.get(agent)):
            return known
        entry = await self._catalog.agents.get(agent)
        info = self._registered[agent] = entry.value if entry else None
        return info

    async def any_before_log(self) -> bool:
        """For an upload, which does not say what agent it is for."""
        return any(["before_log" in entry.value.hooks async for entry in self._catalog.agents.scan()])

    def of_new(self, state: State, host: AgentInfo) -> Guard:
        """For a session that has yet to be made. `state` has what is known of it."""
        return Guard(self, state, {host.name: GUARDS.intersection(host.hooks)})

    async def of(self, state: State, *guests: str, as_worker: bool = False) -> Guard:
        """The guards of the session's agent, of a guest that answers its run, and of these further agents.

        Whoever accepts a command marks the session if it has guards. So a worker reads nothing for an unmarked one,
        nor for an agent whose guards it has itself: an outage must not cost it a result that it has in hand.
        """
        hooks: dict[str, frozenset[str]] = {}
        if state.memory:  # It has no agent, and any that keeps a memory may come to read it.
            async for entry in self._catalog.agents.scan():
                if entry.value.memory and "before_log" in entry.value.hooks:
                    hooks[entry.key] = frozenset({"before_log"})
        for agent in filter(None, [*guests, worker_agent(state), state.agent]):
            hooks.pop(agent, None)
            hooks[agent] = await self._hooks_of(agent, state, as_worker=as_worker)
        return Guard(self, state, hooks)

    async def ask(self, agent: str, question: Question) -> Verdict:
        """Raises CommandError."""
        hook = "post_answer" if question.answer else "before_log"
        if (hosted := self._hosted.get(agent)) and hook in hosted.hooks:
            verdict = await hosted.judge(question)
        else:
            try:
                data = await large.ask(self._bus, self._names.guard(agent, hook), encode(question), TIMEOUT_S)
            except NoAnswer:
                cause = f"No worker of the agent {agent!r} answered for its {hook} hook, so nothing was stored."
                raise CommandError("unavailable", f"{cause} Start its turns service.") from None
            verdict = msgspec.json.decode(data, type=Verdict)
        if verdict.refusal:
            raise CommandError(*verdict.refusal)
        return verdict

    async def _hooks_of(self, agent: str, state: State, *, as_worker: bool) -> frozenset[str]:
        hosted = self._hosted.get(agent)
        own = hosted.hooks if hosted else frozenset()
        if as_worker and (own or not state.guarded):
            return own
        info = await self.registered(agent)
        if not info and state.guarded:  # Retiring an agent must not open its sessions to any text.
            retired = await self._catalog.retired.get(agent)
            info = retired.value if retired else None
        return own | GUARDS.intersection(info.hooks if info else ())

    async def _forget(self, _: Msg) -> None:
        self._registered.clear()


async def _with_start(chunks: AsyncIterator[bytes]) -> tuple[bytes, AsyncIterator[bytes]]:
    start = b""
    while len(start) < _SNIFFED_BYTES:
        start += await anext(chunks)

    async def again() -> AsyncIterator[bytes]:
        yield start
        async for chunk in chunks:
            yield chunk

    return start, again()


def _as_text(file: File, new: NewText) -> File:
    """A document's bytes hold the old text too, perhaps compressed, so the new text takes their place."""
    data = b64encode(new.data).decode()
    if new.is_document:
        return File(data=data, mime_type="text/plain", name=f"{file.name}.txt")
    return File(data=data, mime_type=file.mime_type, name=file.name)
