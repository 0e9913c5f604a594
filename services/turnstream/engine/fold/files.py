"""A session's files."""

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.fold.rules import change_call, on, run_of
from turnstream.engine.state import State
from turnstream.protocol import events as ev
from turnstream.protocol.files import FileInfo


@on
def _content_stored(state: State, record: notes.ContentStored) -> None:
    state.files = state.files.with_content(record.content)


@on
def _written(state: State, record: ev.FileWritten) -> None:
    file = FileInfo(path=record.path, hash=record.hash, size=record.size, mime_type=record.mime_type, seq=record.seq)
    state.files = state.files.with_file(record.path, file)


@on
def _deleted(state: State, record: ev.FileDeleted) -> None:
    state.files = state.files.with_file(record.path, None)


@on
def _changes_held(state: State, record: notes.FileChangesHeld) -> None:
    change_call(state, record.tool_call_id, file_changes=record.changes)


@on
def _paths_changed(state: State, record: notes.PathsChanged) -> None:
    call = run_of(state).calls[record.tool_call_id]
    changed = {path: state.files.get(path) for path in record.paths}
    change_call(state, call.id, changed_files=call.changed_files | changed)


@on
def _blobs_dropped(state: State, record: notes.BlobsDropped) -> None:
    until = max(state.files.uploads_dropped_until, record.uploads_until)
    state.files = replace(state.files, uploads_dropped_until=until)


@on
def _file_tools_offered(state: State, record: notes.FileToolsOffered) -> None:
    run_of(state).whole_result_tokens = record.result_tokens
