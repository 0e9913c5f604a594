"""Copies the bytes of files from a sub-agent to its parent."""

from collections.abc import Callable

from msgspec.structs import replace

from turnstream.engine.file_map import FileChange
from turnstream.engine.run.files import Changes
from turnstream.engine.state import State
from turnstream.engine.step import Step
from turnstream.engine.waiting.child_files import NOTHING_RETURNED, Returned, outputs_to_copy
from turnstream.folders.chunks import checked
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import OUTPUTS, clean_path
from turnstream.store.files.blob_writer import BlobWriter
from turnstream.store.files.logged import LoggedFolder
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.session_log import SessionLog


async def commit_with_outputs(
    store: StoreParts, parent: SessionLog, child: State, decide: Callable[[Step, Returned], None]
) -> State:
    """Make a commit in the parent, for which a child that has answered has had its outputs copied."""
    blobs, returned = BlobWriter(store, parent), NOTHING_RETURNED

    def with_outputs(step: Step) -> Step:
        decide(step, returned)
        return step

    if not (child.task and child.task.answer and child.files.folders.get(OUTPUTS)):
        return (await parent.commit(with_outputs)).state
    with store.bus.continuity.unbroken():  # A restore would take the blobs away.
        returned = await _copied(store, blobs, await parent.refresh(), child)
        step = await parent.commit(with_outputs)
    await blobs.settle(step.state)
    return step.state


async def _copied(store: StoreParts, blobs: BlobWriter, parent: State, child: State) -> Returned:
    source, changes, contents = LoggedFolder(store.contents, child.session_id, child.files), [], []
    try:
        for path, file in outputs_to_copy(parent, child).items():
            path = clean_path(path)  # It may have become too long.
            await blobs.check_path(path)
            contents.append(content := await blobs.write(checked(source.read(file), file.hash, file.path)))
            copy = replace(file, path=path, hash=content.hash, size=content.size, seq=0)
            changes.append(FileChange(path, parent.files.hash_of(path), copy))
    except CommandError as error:
        if error.code == "unavailable":
            raise
        return Returned(fault=error.message)
    return Returned(Changes(tuple(changes), tuple(contents)))
