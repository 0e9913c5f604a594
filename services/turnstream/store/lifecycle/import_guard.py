"""The door into the log for an export. A filtered log would break its chain of hashes, so it is refused instead."""

import json
from base64 import b64decode
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from hashlib import sha256

from turnstream.engine.file_map import Content
from turnstream.engine.redaction.walk import Walk, walk_as, walk_record
from turnstream.engine.state import SendCommand
from turnstream.engine.texts import LONG_NUMBER
from turnstream.protocol.commands import SESSION_COMMANDS
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import File
from turnstream.protocol.wire import JsonObject, encode
from turnstream.store.format.commits import Commit, Envelopes, unpack
from turnstream.store.tables.guards import Guard

_COMMITS_AT_ONCE = 64


async def check_commits(guard: Guard, chain: list[Commit]) -> None:
    for start in range(0, len(chain) if guard.before_log else 0, _COMMITS_AT_ONCE):
        batch = chain[start : start + _COMMITS_AT_ONCE]
        if not await _passes(guard, chain, batch):
            for commit in batch:
                if not await _passes(guard, chain, [commit]):
                    raise _refusal(f"a text on line {commit.number} of the export, near event {commit.seq}")
            raise _refusal("a text of the export")


async def checked_file(guard: Guard, content: Content, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """It raises only at the end, but gives nothing on the way that the hook has not passed."""
    digest = sha256()
    async for chunk in guard.file(chunks):
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != content.hash:
        raise _refusal(f"the file whose hash is {content.hash}")


async def _passes(guard: Guard, chain: list[Commit], commits: Iterable[Commit]) -> bool:
    found = _Found()
    for commit in commits:
        records = encode(unpack(commit, Envelopes(chain, commit.number)).records)
        for record in json.loads(records, parse_int=_if_long, parse_float=lambda _: None):
            walk_record(record, found)
    return await guard.leaves_alone([*filter(None, found.texts)], [*map(b64decode, filter(None, found.files))])


def _if_long(digits: str) -> int | None:
    """The walk takes any number for a text, but the hook is shown only long whole ones."""
    return number if abs(number := int(digits)) >= LONG_NUMBER else None


def _refusal(what: str) -> CommandError:
    return CommandError(
        "invalid_request",
        f"The before_log hook would change {what}, and an export cannot be changed. "
        "Redact that text where the session came from, and export it again.",
    )


class _Found:
    """Visits records, and keeps each text and attached file once."""

    def __init__(self) -> None:
        self.texts: dict[str, None] = {}
        self.files: set[str] = set()

    def text(self, text: str) -> str:
        self.texts[text] = None
        return text

    def path(self, path: str) -> str:
        return self.text(path)

    def identifier(self, name: str, value: str) -> None:
        pass

    def struct(self, kind: type, before: JsonObject, after: JsonObject) -> JsonObject:
        if kind is File:
            self.files.add(after["data"])
        elif kind is SendCommand:
            walk_as(SESSION_COMMANDS[after["name"]], after["fields"], self)
        return after

    def whole_message(self, fields: JsonObject, walk: Walk) -> JsonObject:
        walk(fields, self)
        return fields
