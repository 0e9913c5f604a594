"""The files of one execution of a tool call, and the table of what is mounted among them."""

from collections.abc import Callable

from turnstream.engine.run import files
from turnstream.engine.step import Step
from turnstream.folders.folder import Folder, Mounts
from turnstream.store import Store
from turnstream.store.files.pending import PendingFolder
from turnstream.store.log.session_log import SessionLog


class CallWorkspace:
    """`holder` is the worker's claim, and `caller` the workspace of the tool that makes this call, if one does."""

    def __init__(
        self,
        store: Store,
        log: SessionLog,
        holder: str,
        check_running: Callable[[], None],
        caller: "CallWorkspace | None",
    ) -> None:
        self._store = store
        self.own: PendingFolder = PendingFolder(store, log, holder, check_running, caller.own if caller else None)
        mounted: dict[str, Folder] = {}
        self.folder = Mounts(self.own, mounted)
        self._step: Step | None = None

    def changes_for(self, step: Step) -> files.Changes:
        """For the step that ends the call, or makes it wait."""
        self._step = step
        return self.own.changes

    def settle(self) -> None:
        """Call this once that step is stored. Whatever is not settled is left to the sweep."""
        if self._step and self.own.blobs.has_staged:
            self._store.background(self.own.blobs.settle(self._step.state))
