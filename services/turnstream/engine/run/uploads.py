"""The files of an input, in a workspace. Each is logged in `/uploads` in the input's own commit."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import PurePosixPath
from typing import NamedTuple

from msgspec.structs import replace

from turnstream.engine.file_map import Content, FileMap
from turnstream.engine.run import files
from turnstream.engine.step import Step
from turnstream.protocol import commands as cmd
from turnstream.protocol.files import NOT_IN_A_NAME, UPLOADS
from turnstream.protocol.messages import Extracted, File, ImageContent, UserMessage

_MAX_STEM_BYTES = 200
_MAX_SUFFIX_BYTES = 20


class Upload(NamedTuple):
    """A file whose bytes are in their blob. A small one is also sent whole: as `file`'s data, or as `picture`."""

    file: File
    content: Content
    picture: ImageContent | None = None


def told_of(present: FileMap, message: UserMessage, uploads: Sequence[Upload]) -> UserMessage:
    """The message, with the path that each file is to have."""
    told: list[File] = []
    for upload in uploads:
        path = _free_path(upload.file.name, present, [file.path for file in told])
        file = replace(upload.file, path=path, size=upload.content.size)
        if not file.data:
            # As its text, this is what hooks and summaries are shown too.
            notice = f"It is saved as {path} ({file.size:,} bytes). Use read_file, search_files or another tool on it."
            file = replace(file, extracted=Extracted(text=notice))
        told.append(file)
    pictures = [upload.picture for upload in uploads if upload.picture]
    return replace(message, content=[*message.content, *pictures], files=told)


def write(step: Step, message: UserMessage, uploads: Sequence[Upload]) -> None:
    """Straight after the input's own event, so that a rewind to just before that takes the files back too."""
    for file, upload in zip(message.files or (), uploads, strict=False):
        assert file.path
        files.write(step, file.path, upload.content, file.mime_type, actor=message.actor)


def for_child(command: cmd.Prompt | cmd.Steer | cmd.FollowUp, message: UserMessage) -> cmd.Steer:
    """An input that answers a sub-agent's question. That agent is sent only the files that any agent can take."""
    told = (message.files or [])[: len(command.files or ())]  # The rest are copies of the images, which it is sent.
    notices = [f"[The file {file.name!r} is with the agent that gave you your task.]" for file in told if not file.data]
    whole = [File(data=file.data, mime_type=file.mime_type, name=file.name) for file in told if file.data]
    text = "\n".join([command.message, *notices]).strip()
    return cmd.Steer(message=text, images=command.images, files=whole or None, actor=command.actor)


def withdraw(step: Step, message: UserMessage, kept: Iterable[File] = ()) -> None:
    """Delete the uploads of an input that will not join the conversation, or those that its hooks have not `kept`."""
    paths = {file.path for file in kept}
    for file in message.files or ():
        present = step.state.files.get(file.path) if file.path and file.path not in paths else None
        if present and present.size == file.size:
            files.delete(step, present.path)


def _free_path(name: str, present: FileMap, chosen: Sequence[str | None]) -> str:
    """An upload never replaces a file, since an earlier message may speak of that one."""
    name = NOT_IN_A_NAME.sub("_", unicodedata.normalize("NFC", re.split(r"[/\\]", name)[-1])).strip()
    named = PurePosixPath(name if name.strip(".") else "file")
    stem, suffix = _cut(named.stem, _MAX_STEM_BYTES), _cut(named.suffix, _MAX_SUFFIX_BYTES)
    paths = (f"{UPLOADS}/{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in count(1))
    return next(path for path in paths if not (path in chosen or present.get(path) or present.folders.get(path)))


def _cut(text: str, limit_bytes: int) -> str:
    return text.encode()[:limit_bytes].decode(errors="ignore")
