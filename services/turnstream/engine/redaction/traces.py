"""Erasing something from a log, and with it whatever would let someone guess it.

A digest of a request gives away a short text in it to anyone who tries them all. So each digest that may cover what was
erased is replaced by a word that matches nothing, or is taken out.
"""

import re
from itertools import groupby
from typing import cast

import msgspec

from turnstream.engine import notes
from turnstream.engine.fold import apply
from turnstream.engine.redaction.erasers import Eraser
from turnstream.engine.redaction.walk import with_changes
from turnstream.engine.run.recording import NO_DIGEST, edits_for
from turnstream.engine.state import RequestPart, State
from turnstream.protocol.wire import JsonObject, encode

_DIGESTS = ("requestHash", "binding")
_TOOLS_REQUEST_ID = re.compile(r"w[0-9a-f]{16}\.\d+\.[0-9a-f]{16}")
_REMEMBERED_RUNS = 4_096


class LogEraser:
    """Is given each commit's records, in order. With `has_erased`, the log before them is known to have changed."""

    def __init__(self, eraser: Eraser, *, has_erased: bool = False) -> None:
        self._eraser, self._has_erased = eraser, has_erased
        self._voided: set[str] = set()
        self._old, self._new = State(), State()  # These hold only the parts of the last recorded request.
        self._erased_runs: dict[tuple[str, ...], list[str]] = {}

    def erase(self, records: list[JsonObject], *, search: bool = True, in_files: bool = False) -> list[JsonObject]:
        """A record that does not change is returned as the very same object. Without `search`, only digests go.

        `in_files` says that something has been erased from the files that this commit writes.
        """
        erased, found = [], in_files
        for record in records:
            if self._has_erased and record["type"] == "message_end":
                self._voided |= {record["message"][name] for name in _DIGESTS if name in record["message"]}
            new = record
            if search:
                new = self._recording(record) if record["type"] == "_request" else self._eraser.erase(record)
            found, self._has_erased = found or new is not record, self._has_erased or new is not record
            erased.append(self._without_digests(new) if self._voided else new)
        # A command that changed nothing leaves only its digest, which may be of the text too.
        if found or (self._has_erased and not any("seq" in record for record in records)):
            from_page = any("frontEnd" in one.get("message", {}).get("metadata", ()) for one in _inputs(records))
            return [_unguessable(record, from_page) if record["type"] == "_answered" else record for record in erased]
        return erased

    def _without_digests(self, record: JsonObject) -> JsonObject:
        def cleaned(message: JsonObject) -> JsonObject:
            return message | {name: NO_DIGEST for name in _DIGESTS if message.get(name) in self._voided}

        match record["type"]:
            case "message_end" | "turn_end":
                return with_changes(record, {"message": cleaned(record["message"])})
            case "agent_end":
                return with_changes(record, {"messages": list(map(cleaned, record["messages"]))})
            case "_restored":
                entries = [entry | {"message": cleaned(entry["message"])} for entry in record["entries"]]
                return with_changes(record, {"entries": entries})
        return record

    def _recording(self, record: JsonObject) -> JsonObject:
        """A request's parts are made from earlier ones, by their places. So after a change, the edits are made anew."""
        note, new = msgspec.convert(record, notes.RequestRecorded), self._new
        is_in_step = (self._old.request_parts, self._old.request_literals) == (new.request_parts, new.request_literals)
        apply(self._old, note)
        parts: list[RequestPart] = []
        # A message or a file is spelled in a request as its dialect likes, so it cannot be found there for certain.
        is_dropped = self._has_erased and not self._eraser.finds_every_copy
        for kind, group in groupby(() if is_dropped else self._old.request_parts, type):
            run = tuple(group)
            parts += self._erased_run(cast(tuple[str, ...], run)) if kind is str else run
        if not is_in_step or tuple(parts) != self._old.request_parts:
            note = notes.RequestRecorded(edits=edits_for(parts, new.request_parts + new.request_literals))
        apply(new, note)
        return with_changes(record, {"edits": msgspec.json.decode(encode(note.edits))})

    def _erased_run(self, literals: tuple[str, ...]) -> list[str]:
        if literals not in self._erased_runs:
            if len(self._erased_runs) >= _REMEMBERED_RUNS:
                self._erased_runs.clear()
            in_json = encode(self._eraser.replacement)[1:-1].decode()
            self._erased_runs[literals] = list(filter(None, self._eraser.finder.replaced_across(literals, in_json)))
        return self._erased_runs[literals]


def _inputs(records: list[JsonObject]) -> list[JsonObject]:
    return [record for record in records if record["type"] == "input_accepted"]


def _unguessable(note: JsonObject, from_page: bool) -> JsonObject:
    """A front end's and a tool's `requestId` is itself a digest of the command."""
    is_digest = from_page or _TOOLS_REQUEST_ID.fullmatch(note["requestId"])
    return with_changes(note, {"digest": NO_DIGEST, "requestId": NO_DIGEST if is_digest else note["requestId"]})
