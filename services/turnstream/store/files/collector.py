"""Drops the blobs that were staged and never logged, because their writer died, gave up or was refused."""

from turnstream.engine.file_map import FileMap
from turnstream.engine.run import files
from turnstream.engine.step import Step
from turnstream.store.format.commits import parse
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.errors import Deleted
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables.contents import Staged

UPLOAD_LASTS_MS = 3_600_000
"""How long a command's blob may take, from its first piece to its commit."""
_LAST_PIECE_MS = 300_000
"""For a piece that was accepted just in time to arrive, and for clocks that differ."""
CALL_RECHECK_MS = 5_000


class Collector:
    """Any number may run at once."""

    def __init__(self, store: StoreParts) -> None:
        self._store, self._read_until = store, 0
        self._look_at: dict[Staged, int] = {}
        self._kept: tuple[FileMap | None, set[str]] = None, set()

    async def due(self) -> list[Staged]:
        async for staged in self._store.contents.staged.scan(self._read_until):
            self._read_until = staged.revision
            lasts_ms = CALL_RECHECK_MS if staged.value.holder else UPLOAD_LASTS_MS + _LAST_PIECE_MS
            self._look_at[staged] = staged.value.begun_at + lasts_ms
        self._kept, now = (None, set()), self._store.clock()
        return [staged for staged, at_ms in self._look_at.items() if at_ms <= now]

    async def collect(self, staged: Staged) -> None:
        # Each look comes later than the last, so that a long call or an unreadable session costs little.
        now = self._store.clock()
        self._look_at[staged] = now + min(max(CALL_RECHECK_MS, (now - staged.value.begun_at) // 4), UPLOAD_LASTS_MS)
        if not await self._store.contents.staged.get(staged.key) or await self._settle(staged):
            del self._look_at[staged]

    async def _settle(self, staged: Staged) -> bool:
        """False if the blob's call is still running."""
        store, blob, staging = self._store, staged.key, staged.value

        def decide(step: Step) -> tuple[bool, bool]:
            kept = self._blobs_in(step.state.files)
            return files.give_up_blob(step, blob, staging.begun_at, staging.holder, kept), blob in kept

        try:
            log = await store.logs.cached(staging.session_id)
            given_up, is_kept = await log.commit(decide)
            if given_up and log.state.files.has_forgotten and blob in await blobs_named_by(log):
                given_up, is_kept = False, True
            await store.file_bytes.count(log.state)  # The writer may have died before it could.
        except Deleted:
            given_up, is_kept = True, False
        if given_up:
            await store.contents.drop(staging.session_id, blob)
        if given_up or is_kept:
            await store.contents.staged.remove(staged)
        return given_up or is_kept

    def _blobs_in(self, of: FileMap) -> set[str]:
        """A dead call may leave thousands of blobs, and the set is made once for all of them."""
        last, blobs = self._kept
        if not last or last.contents is not of.contents:
            self._kept = of, (blobs := {content.blob for content in of.contents.values()})
        return blobs


async def blobs_named_by(log: SessionLog) -> set[str]:
    """A memory's state forgets old versions, and then only its commits tell."""
    named = {content.blob for content in log.state.files.contents.values()}
    async for batch in log.chain.batches(1, log.length if log.state.files.has_forgotten else 0):
        for commit in batch:
            named |= {one["content"]["blob"] for one in parse(commit.data).records if one["type"] == "_content"}
    return named
