"""The way by which every file's bytes enter the store."""

from collections.abc import AsyncIterable, AsyncIterator
from hashlib import sha256

from turnstream.engine.file_map import Content
from turnstream.engine.state import State
from turnstream.folders.chunks import peeked, run_all
from turnstream.secrecy import SECRETS
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables.blobs import CHUNK_BYTES
from turnstream.store.tables.contents import Staged
from turnstream.store.tables.tenants import check_room


class BlobWriter:
    """The blobs that one commit is to name. `holder` is the claim under which that commit will be made, if any."""

    def __init__(self, store: StoreParts, log: SessionLog, holder: str | None = None) -> None:
        self._store, self._log, self._holder = store, log, holder
        self._staged: dict[str, Staged] = {}
        self._written_bytes = 0
        self.written: dict[str, Content] = {}
        """By hash."""

    async def write(self, chunks: AsyncIterable[bytes]) -> Content:
        """Store the bytes, less any known secret and as `before_log` leaves them, unless the session has them."""
        guard = await self._store.guards.of(self._log.state)
        return await self.write_guarded(guard.file(chunks))

    async def check_path(self, path: str) -> None:
        await (await self._store.guards.of(self._log.state)).check_path(path)

    async def write_guarded(self, chunks: AsyncIterable[bytes]) -> Content:
        """As `write`, for bytes that have passed `before_log`."""
        store, session_id = self._store, self._log.session_id
        small, chunks = await peeked(SECRETS.remove_from_file(chunks), CHUNK_BYTES)
        if small is not None and (known := self.known(sha256(small).hexdigest())):
            return known
        room_bytes = await store.tenants.room_for_files(self._log.state) - self._written_bytes
        check_room(len(small or b""), room_bytes)
        self.take_over(staged := await store.contents.stage(session_id, store.clock(), self._holder))
        try:
            content = await store.contents.write(session_id, staged.key, _within(room_bytes, chunks))
        except BaseException:
            del self._staged[staged.key]  # A piece may still be on its way, so the sweep drops them later.
            raise
        if known := self.known(content.hash):
            await self._unstage(staged, keep=False)
        return known or self.add(content)

    @property
    def has_staged(self) -> bool:
        return bool(self._staged)

    def known(self, content_hash: str) -> Content | None:
        return self._log.state.files.contents.get(content_hash) or self.written.get(content_hash)

    def take_over(self, staged: Staged) -> None:
        self._staged[staged.key] = staged

    def add(self, content: Content) -> Content:
        self.written[content.hash] = content
        self._written_bytes += content.size
        return content

    async def settle(self, after: State) -> None:
        """Drop the blobs that the commit did not name. `after` is the state that it led to, so it must be stored."""
        kept = {content.blob for content in self.written.values() if after.files.keeps(content)}
        await self._store.file_bytes.count(after)
        await run_all(self._unstage(staged, keep=blob in kept) for blob, staged in list(self._staged.items()))

    async def _unstage(self, staged: Staged, *, keep: bool) -> None:
        del self._staged[staged.key]
        if not keep:
            await self._store.contents.drop(self._log.session_id, staged.key)
        await self._store.contents.staged.remove(staged)


async def _within(room_bytes: float, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    size_bytes = 0
    async for chunk in chunks:
        check_room(size_bytes := size_bytes + len(chunk), room_bytes)
        yield chunk
