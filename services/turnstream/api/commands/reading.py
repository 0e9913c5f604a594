"""The commands that read a session. None of them wakes it."""

from contextlib import aclosing, suppress

import msgspec
from cachetools import TTLCache
from msgspec.structs import replace

from turnstream.engine.commands.decisions import check_point
from turnstream.engine.fold import history
from turnstream.engine.run import recording
from turnstream.engine.state import State
from turnstream.engine.views import state_views
from turnstream.folders.chunks import joined
from turnstream.pools import Pool
from turnstream.protocol import commands as cmd
from turnstream.protocol import replies
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import EVENT_TYPES
from turnstream.protocol.files import CONTENT_REF
from turnstream.protocol.limits import MAX_PAGE
from turnstream.protocol.messages import Message
from turnstream.protocol.wire import encode
from turnstream.scheduling.claims import Claims
from turnstream.store import Store
from turnstream.store.format.audit import BrokenChain, Verifier
from turnstream.store.format.versions import Damaged
from turnstream.store.log.errors import Deleted, Rewritten
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables.feed import EVENT_REF, sendable

MAX_SCANNED_EVENTS = 10_000
"""How many events one `get_events` looks at for those of its `types`."""
PAGES_AT_ONCE = 64


class _Page:
    """Fills up by count and by bytes, but always takes one item."""

    def __init__(self, limit: int, max_bytes: int) -> None:
        self._left, self._bytes_left, self._empty = min(limit, MAX_PAGE), max_bytes - 256, True

    def takes(self, size_bytes: int) -> bool:
        self._left, self._bytes_left = self._left - 1, self._bytes_left - size_bytes - 16
        taken, self._empty = self._empty or (self._left >= 0 and self._bytes_left >= 0), False
        return taken


class SessionReader:
    def __init__(self, store: Store, claims: Claims) -> None:
        self._store, self._claims, self._transfers = store, claims, store.transfers
        self._pages = Pool("pages", PAGES_AT_ONCE)
        # A large event is fetched in many chunks, and should be put together once.
        self._large_events: TTLCache[tuple[str, int, int], bytes] = TTLCache(maxsize=4, ttl=30)
        self._blob_sizes: TTLCache[tuple[str, int], dict[str, int]] = TTLCache(maxsize=4, ttl=30)

    async def read(self, session_id: str, command: cmd.Command) -> object:
        with suppress(Rewritten):
            return await self._read(session_id, command)
        return await self._read(session_id, command)

    async def _read(self, session_id: str, command: cmd.Command) -> object:
        try:
            log = await self._store.logs.current(session_id)
        except Deleted as deleted:
            if not isinstance(command, cmd.GetEvents):
                raise
            last = deleted.tombstone
            return {"events": [last] if command.after < last.seq else [], "head": last.seq}
        except Damaged:
            log = self._store.logs.handle(session_id)  # `verify` and `export` need what is stored, as it is.
            if isinstance(command, cmd.GetCommits):
                return await self._commits(log, command, await log.chain.length())
            if isinstance(command, cmd.GetBlob) and command.ref.startswith(CONTENT_REF):
                return await self._content(log, command)
            raise
        match command:
            case cmd.GetState():
                return await self._state(log, command.seq)
            case cmd.GetMessages():
                async with self._pages.turn():
                    return await self._messages(log, command)
            case cmd.GetEvents():
                async with self._pages.turn():
                    return await self._events(log, command)
            case cmd.GetCommits():
                async with self._pages.turn():
                    return await self._commits(log, command, log.length)
            case cmd.GetRequest():
                return replies.RecordedRequest(body=recording.request_at(await log.state_at(command.seq)))
            case cmd.Republish():
                return await self._republish(log, command.after)
        assert isinstance(command, cmd.GetBlob)
        return await self._blob(log, command)

    async def _state(self, log: SessionLog, seq: int | None) -> replies.SessionState:
        state, commit_hash, partial = log.state, log.hash, None
        if seq is not None:
            check_point(state, seq)
            state, commit_hash = State(session_id=log.session_id, agent=state.agent), ""
        if seq:
            state, commit = await log.at(seq)
            commit_hash = commit.hash
        elif state.run and state.run.phase == "answering" and (holder := state.claims.get("turn")):
            partial = await self._claims.partial(holder)
        host = await self._store.catalog.agents.get(state.agent)
        return state_views.session_state(state, commit_hash, host.value.thinking_level if host else None, partial)

    async def _messages(self, log: SessionLog, command: cmd.GetMessages) -> replies.MessagePage:
        state, length = log.state, log.length
        seq = state.seq if command.seq is None else command.seq
        check_point(state, seq)
        page = _Page(command.limit, self._store.bus.max_bytes)
        messages: list[Message] = []
        for span in history.visible_ranges(state.rewinds, seq):
            if (after := max(command.after, span.start - 1)) >= span.stop - 1:
                continue
            async with aclosing(log.chain.events_after(after, length)) as events:
                async for _, event in events:
                    if event.seq not in span:
                        break
                    if event.type not in history.WITH_MESSAGES:
                        continue
                    if message := history.message_of(msgspec.json.decode(event.data, type=EVENT_TYPES[event.type])):
                        if not page.takes(len(event.data)):
                            return replies.MessagePage(messages=messages, seq=seq, next=messages[-1].seq)
                        messages.append(replace(message, seq=event.seq))
        return replies.MessagePage(messages=messages, seq=seq)

    async def _events(self, log: SessionLog, command: cmd.GetEvents) -> object:
        max_bytes, head, found = self._store.bus.max_bytes, log.state.seq, []
        page = _Page(command.limit, max_bytes)
        types, reached = None if command.types is None else set(command.types), command.after
        async with aclosing(log.chain.events_after(command.after, log.length)) as events:
            async for _, event in events:
                if event.seq > command.after + MAX_SCANNED_EVENTS:
                    break
                if types is None or event.type in types:
                    if not page.takes(len(data := sendable(log.session_id, event, max_bytes))):
                        break
                    found.append(msgspec.Raw(data))
                reached = event.seq
        return {"events": found, "head": head} | ({} if types is None else {"next": reached})

    async def _commits(self, log: SessionLog, command: cmd.GetCommits, total: int) -> replies.CommitPage:
        page = _Page(command.limit, self._store.bus.max_bytes)
        texts, redactions = list[str](), len(log.state.redactions)
        async with aclosing(log.chain.batches(command.after + 1, total)) as batches:
            async for batch in batches:
                for commit in batch:
                    if not page.takes(len(encode(text := commit.data.decode(errors="replace")))):
                        return replies.CommitPage(commits=texts, total=total, redactions=redactions)
                    texts.append(text)
        return replies.CommitPage(commits=texts, total=total, redactions=redactions)

    async def _republish(self, log: SessionLog, after: int) -> replies.Republished:
        """Publishes only what has been on the feed before, so that events still first appear in order."""
        cursor = await self._store.catalog.cursors.get(log.session_id)
        head, page, again = cursor.value.seq if cursor else 0, _Page(MAX_PAGE, 8 * 2**20), []
        inherited = log.chain.location.inherited(log.session_id)
        async with aclosing(
            log.chain.events_after(max(after, inherited.seq if inherited else 0), log.length)
        ) as events:
            async for commit, event in events:
                if event.seq > head or not page.takes(len(event.data)):
                    break
                again.append((commit.hash, event))
        await self._store.feed.publish(log.session_id, again, anew=True)
        return replies.Republished(seq=again[-1][1].seq if again else head, head=head)

    async def _blob(self, log: SessionLog, command: cmd.GetBlob) -> replies.BlobChunk:
        if command.ref.startswith(CONTENT_REF):
            return await self._content(log, command)
        if not command.ref.startswith(EVENT_REF):
            return await self._transfers.offered(log.session_id, command.ref, command.offset)
        digits = command.ref.removeprefix(EVENT_REF)
        if not digits.isdigit() or not 0 < (seq := int(digits)) <= log.state.seq:
            raise CommandError("not_found", f"There is no blob {command.ref!r}. Use the `ref` of a stub.")
        if not (data := self._large_events.get(key := (log.session_id, log.chain.epoch, seq))):
            number = await log.chain.find(seq, log.length)
            [(_, events)] = [found async for found in log.chain.announcements(number, number)]
            data = self._large_events[key] = next(event.data for event in events if event.seq == seq)
        return replies.BlobChunk(
            data=data[command.offset : command.offset + self._transfers.chunk_bytes], size=len(data)
        )

    async def _content(self, log: SessionLog, command: cmd.GetBlob) -> replies.BlobChunk:
        key, blob = (log.session_id, log.chain.epoch), command.ref.removeprefix(CONTENT_REF)
        if blob not in (sizes := self._blob_sizes.get(key, {})):
            sizes = self._blob_sizes[key] = {one.blob: one.size for one in log.state.files.contents.values()}
        if blob not in sizes:  # A memory's state forgets old versions, and a damaged session has no state.
            sizes = self._blob_sizes[key] = await _logged_blob_sizes(log)
        if blob not in sizes:
            raise CommandError("not_found", f"There is no blob {command.ref!r}. Use one that the log names.")
        length = self._transfers.chunk_bytes
        chunks = self._store.contents.read(log.session_id, blob, sizes[blob], command.offset, length)
        return replies.BlobChunk(data=await joined(chunks), size=sizes[blob])


async def _logged_blob_sizes(log: SessionLog) -> dict[str, int]:
    """The size of each file's blob that the log names, as far as its chain of hashes holds."""
    verifier = Verifier()
    with suppress(BrokenChain):
        async with aclosing(log.chain.batches(1, await log.chain.length())) as batches:
            async for batch in batches:
                for commit in batch:
                    verifier.add(commit.data)
    return {content.blob: content.size for content in verifier.contents}
