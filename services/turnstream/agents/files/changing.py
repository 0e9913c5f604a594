"""`write_file`, `edit_file` and `delete_file`. The engine runs those of one answer one after another."""

import re

from turnstream.agents.files.access import FileAccess, file_at
from turnstream.folders.chunks import chunks_of, joined
from turnstream.folders.folder import mime_type_for
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import ABSENT, clean_path

MAX_EDITED_BYTES = 20_000_000
_MAX_NAMED_LINES = 5


async def write_file(access: FileAccess, path: str, text: str) -> str:
    old = await access.folder.find(path := clean_path(path))
    file = await access.folder.write(path, chunks_of(text), mime_type_for(path), old.hash if old else ABSENT)
    return f"{'Replaced' if old else 'Wrote'} {path} ({file.size:,} bytes)."


async def delete_file(access: FileAccess, path: str) -> str:
    file = await file_at(access.folder, path)
    await access.folder.delete(file.path, file.hash)
    return f"Deleted {file.path}"


async def edit_file(access: FileAccess, path: str, old: str, new: str) -> str:
    file = await file_at(access.folder, path)
    if file.size > MAX_EDITED_BYTES:
        raise _not_edited(f"{file.path} has over {MAX_EDITED_BYTES:,} bytes. Write a new file instead.")
    try:
        text = (await joined(access.folder.read(file))).decode()
    except UnicodeDecodeError:
        raise _not_edited(f"{file.path} is not text in UTF-8. Read it, and write a new file instead.") from None
    old, new = old.replace("\r\n", "\n"), new.replace("\r\n", "\n")
    start, end = _only_place(text, old, new, file.path)
    # The model is shown every line break as \n, and the file keeps its own kind.
    if 2 * text.count("\r\n") > text.count("\n"):
        new = new.replace("\n", "\r\n")
    await access.folder.write(file.path, chunks_of(text[:start] + new + text[end:]), file.mime_type, file.hash)
    return f"Edited {file.path} at line {_line_of(text, start)}."


def _only_place(text: str, old: str, new: str, path: str) -> tuple[int, int]:
    plain, lines = text.replace("\r\n", "\n"), list[int]()
    start = at = plain.find(old)
    while at >= 0 and len(lines) < _MAX_NAMED_LINES:
        lines.append(_line_of(plain, at))
        at = plain.find(old, at + 1)
    if len(lines) > 1:
        where = ", ".join(map(str, lines)) + (" and more" if at >= 0 else "")
        raise _not_edited(f"`old` is in {path} more than once, at lines {where}. Add the text around one of them.")
    if not lines:
        raise _not_edited(f"`old` is not in {path}. {_why_missing(plain, old, new)}")
    return _with_returns(text, start), _with_returns(text, start + len(old))


def _with_returns(text: str, place: int) -> int:
    """Where a place in the text with plain line breaks lies in the text itself."""
    for line_break in re.finditer("\r\n", text):
        if line_break.start() >= place:
            break
        place += 1
    return place


def _why_missing(text: str, old: str, new: str) -> str:
    if old.strip() and "".join(old.split()) in "".join(text.split()):
        return "It is there with other spaces or line breaks. Read the file, and copy them exactly."
    if new.strip() and new in text:
        return "But `new` is, so the edit may have been made already. Read the file to see."
    return "An earlier edit, even one of the same answer, may have changed that text. Read the file, and try again."


def _line_of(text: str, place: int) -> int:
    return text.count("\n", 0, place) + 1


def _not_edited(why: str) -> CommandError:
    return CommandError("invalid_request", f"This edit was not made: {why}")
