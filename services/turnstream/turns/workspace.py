"""The files of one execution of a tool call, and the table of what is mounted among them."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from turnstream.agents.files.access import WatchedMounts, files_at
from turnstream.engine.run import files
from turnstream.engine.state import Call
from turnstream.engine.step import Step
from turnstream.engine.waiting.child_files import Given
from turnstream.folders.folder import Folder, Mounts
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import (
    HISTORY,
    MEMORY,
    RESULTS,
    SKILLS,
    UPLOADS,
    FileInfo,
    clean_path,
    is_within,
    no_such_file,
)
from turnstream.store import Store
from turnstream.store.files.log_views import HistoryFolder, ResultsFolder
from turnstream.store.files.memory_looks import MemoryLooks
from turnstream.store.files.pending import PendingFolder
from turnstream.store.log.session_log import SessionLog
from turnstream.turns.memory import CallMemory
from turnstream.turns.replay import Replay

MAX_GIVEN_FILES = 1_000


class CallWorkspace:
    """`holder` is the worker's claim, and `caller` the workspace of the tool that makes this call, if one does."""

    def __init__(
        self,
        store: Store,
        log: SessionLog,
        holder: str,
        check_running: Callable[[], None],
        caller: "CallWorkspace | None",
        skills: Folder | None,
        memory: CallMemory | None,
    ) -> None:
        self._store, self._memory = store, memory
        self.own: PendingFolder = PendingFolder(store, log, holder, check_running, caller.own if caller else None)
        self._results = ResultsFolder(log)
        mounted: dict[str, Folder] = {RESULTS: self._results, HISTORY: HistoryFolder(log)}
        if skills:
            mounted[SKILLS] = skills
        if memory:
            mounted[MEMORY] = memory.folder
        self.folder, self.watched = Mounts(self.own, mounted), WatchedMounts(self.own, mounted)
        self._step: Step | None = None

    def pin(self, call: Call, replay: Replay) -> None:
        """A durable tool must read the same each time that it runs."""
        self.own.pin(call.files_at_start)
        self._results.pin()
        if self._memory:
            self._memory.folder.looks = MemoryLooks(replay.memory_looks, lambda: replay.is_catching_up)

    async def for_child(self, paths: Sequence[str]) -> Given:
        """The files that a sub-agent is to be given. It has mounted folders of its own, so ours go in its /uploads."""
        found: dict[str, FileInfo] = {}
        for path in dict.fromkeys(paths):
            if not (named := await files_at(self.folder, path)):
                raise no_such_file(path)
            found |= {file.path: file for file in named}
            if len(found) > MAX_GIVEN_FILES:
                raise CommandError("too_large", f"A sub-agent may be given {MAX_GIVEN_FILES:,} files. Give fewer.")
        given, contents = [], []
        for file in found.values():
            if any(is_within(file.path, point) for point in self.folder.mounted):
                contents.append(content := await self.own.blobs.write(self.folder.read(file)))
                file = replace(file, path=clean_path(UPLOADS + file.path), hash=content.hash, size=content.size)
            given.append(file)
        return Given(tuple(given), tuple(contents))

    def changes_for(self, step: Step) -> files.Changes:
        """For the step that ends the call, or makes it wait."""
        self._step = step
        if self._memory:
            self._memory.note_seen(step)
        return self.own.changes

    def settle(self) -> None:
        """Call this once that step is stored. Whatever is not settled is left to the sweep."""
        if self._step and self.own.blobs.has_staged:
            self._store.background(self.own.blobs.settle(self._step.state))
