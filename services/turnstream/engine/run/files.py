"""Changing a session's files: by a command, with a call's result, or by a rewind.

The bytes are in a blob before any decision here is made, and a commit only names them. A blob that no commit comes to
name is dropped, but first the log is given a record after which none can: see `give_up_blob`.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from turnstream.engine import notes
from turnstream.engine.file_map import Content, FileChange, FileMap
from turnstream.engine.state import Call
from turnstream.engine.step import Step
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import FileInfo, check_size, check_unchanged, folders_of, no_such_file
from turnstream.protocol.limits import MAX_WORKSPACE_BYTES, MAX_WORKSPACE_FILES


class Changes(NamedTuple):
    """What a call has done to files, and the blobs that it has written for that."""

    files: tuple[FileChange, ...] = ()
    contents: tuple[Content, ...] = ()


NO_CHANGES = Changes()


def check_write(files: FileMap, path: str, size: int, if_hash: str | None = None) -> None:
    check_size(size)
    check_unchanged(path, old := files.get(path), if_hash)
    if files.folders.get(path):
        raise CommandError("conflict", f"{path} is a folder. Give the file another name.")
    if file := next(filter(files.get, folders_of(path)), None):
        raise CommandError("conflict", f"{file} is a file, so it cannot be a folder too. Choose another path.")
    if not old and files.count >= MAX_WORKSPACE_FILES:
        raise CommandError("too_large", f"A session may have {MAX_WORKSPACE_FILES:,} files. Delete some.")
    if files.size_bytes - (old.size if old else 0) + size > MAX_WORKSPACE_BYTES:
        raise CommandError("too_large", f"A session's files may have {MAX_WORKSPACE_BYTES:,} bytes. Delete some.")


def check_delete(files: FileMap, path: str, if_hash: str | None = None) -> FileInfo:
    check_unchanged(path, file := files.get(path), if_hash)
    if not file:
        raise no_such_file(path)
    return file


def write(
    step: Step, path: str, content: Content, mime_type: str, if_hash: str | None = None, actor: str | None = None
) -> ev.FileWritten:
    """Log a file whose blob belongs to no call."""
    files = step.state.files
    check_write(files, path, content.size, if_hash)
    if not files.contents.get(content.hash) and content.begun_at <= files.uploads_dropped_until:
        raise upload_expired()
    keep(step, [content])
    return step.emit(ev.FileWritten(path=path, hash=content.hash, size=content.size, mime_type=mime_type, actor=actor))


def delete(step: Step, path: str, if_hash: str | None = None, actor: str | None = None) -> ev.FileDeleted:
    file = check_delete(step.state.files, path, if_hash)
    return step.emit(ev.FileDeleted(path=path, hash=file.hash, size=file.size, mime_type=file.mime_type, actor=actor))


def apply(step: Step, call: Call, changes: Changes) -> str | None:
    """Log all the changes of a call that has succeeded. Or log none of them, and return why."""
    # Deletions go first, since they make room, and may free a name for a folder.
    wanted = sorted(changes.files or call.file_changes, key=lambda change: bool(change.file))
    files, written = step.state.files, {content.hash for content in changes.contents}
    try:
        for change in wanted:
            check_unchanged(change.path, files.get(change.path), change.before)
            if change.file:
                check_write(files, change.path, change.file.size)
                if not (files.contents.get(change.file.hash) or change.file.hash in written):
                    return f"The content of {change.path} has been redacted meanwhile."
            files = files.with_file(change.path, change.file)
    except CommandError as refusal:
        return refusal.message
    keep(step, changes.contents)
    for change in wanted:
        _put(step, change.path, change.file, call.id)
    if wanted and call.parent:
        step.note(notes.PathsChanged(tool_call_id=call.id, paths=tuple(change.path for change in wanted)))
    return None


def hold(step: Step, call_id: str, changes: Changes) -> None:
    """Keep the changes of a call that is about to wait, until it has its result."""
    if changes.files:
        keep(step, changes.contents)
        step.note(notes.FileChangesHeld(tool_call_id=call_id, changes=changes.files))


def restore(step: Step, past: FileMap) -> None:
    """Make the files what they were at a rewind's target, with an event for each that differs."""
    now = step.state.files
    for file in now.listed():
        if not past.get(file.path):
            _put(step, file.path, None)
    for file in past.listed():
        if not (present := now.get(file.path)) or (present.hash, present.mime_type) != (file.hash, file.mime_type):
            _put(step, file.path, file)


def give_up_blob(step: Step, blob: str, begun_at: int, holder: str | None, kept: Collection[str]) -> bool:
    """Make sure that no later commit names this blob. False if it is among those `kept`, or its call may still end.

    `holder` is the claim under which a call wrote it. Once that claim has ended, it can commit nothing more. The note
    is written even then, since only a write proves that the state is the latest.
    """
    if blob in kept or (holder and holder in step.state.claims.values()):
        return False
    step.note(notes.BlobsDropped(uploads_until=0 if holder else begun_at))
    return True


def upload_expired() -> CommandError:
    return CommandError("not_found", "There is no such upload, or it took too long. Send the file again.")


def keep(step: Step, contents: Iterable[Content]) -> None:
    """Log these blobs, so that they stay as long as the session does."""
    for content in contents:
        if not step.state.files.contents.get(content.hash):
            step.note(notes.ContentStored(content=content))


def _put(step: Step, path: str, file: FileInfo | None, call_id: str | None = None) -> None:
    kind = ev.FileWritten if file else ev.FileDeleted
    if file := file or step.state.files.get(path):
        step.emit(kind(path=path, hash=file.hash, size=file.size, mime_type=file.mime_type, tool_call_id=call_id))
