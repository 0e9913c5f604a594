"""The files that a sub-agent is given, and those that it hands back.

Blobs belong to one session, so the bytes are copied first, and only then does a commit name them. A copy that a crash
has left unnamed is swept away, and the effect that it was for is delivered again.
"""

from collections.abc import Sequence
from typing import NamedTuple

from turnstream.engine.file_map import Content, FileChange
from turnstream.engine.run import files
from turnstream.engine.state import Child, State
from turnstream.engine.step import Step
from turnstream.engine.waiting import waits
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import OUTPUTS, FileInfo

AGENTS = "/agents"
_MAX_NAMED = 20


class Given(NamedTuple):
    """Files by their paths in the child. `contents` are new blobs of the parent, for those from a mounted folder."""

    files: tuple[FileInfo, ...] = ()
    contents: tuple[Content, ...] = ()


class Returned(NamedTuple):
    """A child's outputs, by their paths in its parent, whose blobs they are in. `fault` says why there are none."""

    changes: files.Changes = files.NO_CHANGES
    fault: str | None = None


NOTHING_GIVEN, NOTHING_RETURNED = Given(), Returned()


def receive(step: Step, given: Sequence[FileInfo], parent: State) -> None:
    """In a child's first commit. Its blobs have the same names as its parent's."""
    for file in given:
        content = parent.files.contents.get(file.hash)
        assert content, "a session keeps every content that it has logged"
        files.write(step, file.path, content, file.mime_type)


def told_of(task: str, given: Sequence[FileInfo]) -> str:
    return f"{task}\n\n[You are given these files:\n{_listed(given)}]" if given else task


def outputs_to_copy(parent: State, child: State) -> dict[str, FileInfo]:
    """What the parent has yet to take back, by the path that each file will have there."""
    link, answer = parent.children.get(child.session_id), child.task and child.task.answer
    if not (link and link.wanted and link.returns_files and answer and answer.outcome == "completed"):
        return {}
    folder = f"{AGENTS}/{child.session_id}"
    return {folder + file.path.removeprefix(OUTPUTS): file for file in child.files.listed(f"{OUTPUTS}/")}


def take_back(step: Step, child: Child, returned: Returned) -> str:
    """Log a child's outputs with its answer, and return what the model is to be told of them."""
    changes, fault = returned
    if fault := fault or _refusal(step.state, changes):
        return f"\n[Its files could not be copied to you. {fault}]"
    if not child.wait_id:
        contents = {content.hash: content for content in changes.contents}
        for file in _files_of(changes.files):
            files.write(step, file.path, contents[file.hash], file.mime_type)
    elif call := waits.find(step.state, child.wait_id):
        files.hold(step, call.id, changes)
    return f"\n[Its files are now yours:\n{_listed(_files_of(changes.files))}]" if changes.files else ""


def _refusal(state: State, changes: files.Changes) -> str | None:
    after = state.files
    try:
        for content in changes.contents:
            if not after.contents.get(content.hash) and content.begun_at <= after.uploads_dropped_until:
                return "The copy took too long."
        for file in _files_of(changes.files):
            files.check_write(after, file.path, file.size)
            after = after.with_file(file.path, file)
    except CommandError as refusal:
        return refusal.message
    return None


def _files_of(changes: Sequence[FileChange]) -> list[FileInfo]:
    return [change.file for change in changes if change.file]


def _listed(named: Sequence[FileInfo]) -> str:
    lines = [f"{file.path} ({file.size:,} bytes)" for file in named[:_MAX_NAMED]]
    return "\n".join([*lines, f"and {len(named) - _MAX_NAMED:,} more"] if len(named) > _MAX_NAMED else lines)
