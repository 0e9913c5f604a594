"""A run's memory on its worker: showing `MEMORY.md` before an answer, and mounting the folder for a call."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

from turnstream.agents.hosting.binding import RunBinding
from turnstream.agents.hosting.screening import Blocked
from turnstream.engine.file_map import NO_FILES
from turnstream.engine.run import memory
from turnstream.engine.state import Call, State
from turnstream.engine.step import Step
from turnstream.folders.chunks import joined
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import ABSENT
from turnstream.protocol.tools import RUN_CODE
from turnstream.store import Store
from turnstream.store.files.logged import LoggedFolder
from turnstream.store.files.memory import MemoryFolder, version_of
from turnstream.store.lifecycle.memories import find_memory
from turnstream.store.log.session_log import SessionLog

logger = logging.getLogger(__name__)

_DAMAGED = "damaged"


async def news_of_memory(
    store: Store, state: State, binding: RunBinding, result_limit: int
) -> Callable[[Step], None] | None:
    """What to log before the model is asked, if it does not know `MEMORY.md` as it is now. Raises FunctionFailed."""
    name = await binding.memory_name(state)
    try:
        log = await find_memory(store, name, state.tenant) if name else None
        files = log.state.files if log else NO_FILES
        if not memory.is_due(state, version := version_of(files, memory.INDEX)):
            return None
        if not (log and (file := files.get(memory.INDEX))):
            return partial(memory.show, version=ABSENT, text=memory.EMPTY, whole=True)
        data = await joined(LoggedFolder(store.contents, log.session_id, files).read(file, 0, memory.SHOWN_BYTES))
    except CommandError as error:
        if error.code != "failed":
            raise
        if not memory.is_due(state, _DAMAGED):  # Every session that shares the memory must still get its answers.
            return None
        logger.warning("A run goes on without its memory. %s", error, extra={"session_id": state.session_id})
        return partial(memory.show, version=_DAMAGED, text=memory.UNREADABLE, whole=False)
    text = data.decode("utf-8-sig", "replace").replace("\r\n", "\n")
    shown = memory.beginning(text, result_limit)
    whole = shown == text and len(data) == file.size
    try:
        if shown.strip():
            guard = await store.guards.of(state, as_worker=True)
            shown = await (await binding.screen(state)).text(await guard.value(shown, "file"), "memory")
    except (Blocked, CommandError) as refusal:
        if isinstance(refusal, CommandError) and refusal.code == "unavailable":
            raise
        return partial(memory.show, version=version, text=memory.WITHHELD, whole=False)
    return partial(memory.show, version=version, text=memory.framed(shown, whole=whole), whole=whole)


class CallMemory:
    """The model decides on a change before its call begins, so its own tools are held to what it had seen by then."""

    def __init__(
        self,
        store: Store,
        name: str,
        log: SessionLog,
        call: Call,
        check_running: Callable[[], None],
        commit: Callable[[Callable[[Step], None]], Awaitable[None]],
    ) -> None:
        self._tool, self._known = call.name, log.state.memory_seen
        is_blind = call.name in ("write_file", "delete_file", RUN_CODE)
        known = self._known if is_blind else None
        self.folder = MemoryFolder(store, name, log, call, check_running, commit, known)

    def note_seen(self, step: Step) -> None:
        """For the step that ends the call."""
        found, left = self.folder.found, self.folder.left
        match self._tool:
            case "read_file":
                memory.note_seen(
                    step, {path: version for path, version in found.items() if version or path in self._known}
                )
            case "write_file" | "delete_file":
                memory.note_seen(step, left)
            case "edit_file":  # The rest of the file may have been news to the model.
                memory.note_seen(
                    step, {path: new for path, new in left.items() if self._known.get(path) == found[path]}
                )
