"""Erasing a text, or a message, from a record. A log's records must come in order."""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from hashlib import sha256
from typing import cast

import msgspec

from turnstream.engine import notes
from turnstream.engine.fold.history import message_of
from turnstream.engine.redaction.finder import Finder
from turnstream.engine.redaction.walk import Walk, walk_as, walk_json, walk_record, with_changes
from turnstream.engine.state import SendCommand
from turnstream.protocol import events as ev
from turnstream.protocol.commands import SESSION_COMMANDS
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import PDF, File, ImageContent, TextContent, ThinkingContent, ToolCall
from turnstream.protocol.page_context import page_context_of
from turnstream.protocol.wire import JsonObject, encode, strings_in

SHORTEST_QUOTE = 8
"""A shorter text may well stand by chance in a binary file, or in what another message says."""

_CHOSEN_BY_CALLERS = frozenset({"key", "tenant", "timerId", "requestId", "customType"})
_SIGNATURES: dict[type, str] = {
    TextContent: "textSignature",
    ThinkingContent: "thinkingSignature",
    ToolCall: "thoughtSignature",
}
_QUOTING_NOTES = ("_effect", "_restored")
_REMEMBERED_MESSAGES, _REMEMBERED_MESSAGE_BYTES = 32, 64 * 1024


class Eraser:
    """Erases every occurrence of some texts, and all arguments of the calls `call_ids`.

    One of the `short_texts` is erased only where it is a whole string, since within another it may stand by chance.
    """

    def __init__(
        self,
        texts: list[str],
        replacement: str,
        call_ids: tuple[str, ...] = (),
        short_texts: frozenset[str] = frozenset(),
    ) -> None:
        self.short_texts = short_texts
        self.finder, self.replacement, self.call_ids = Finder(texts, replacement), replacement, call_ids
        self.kept: set[str] = set()
        """The identifiers that hold a text, and the files that could not be searched."""
        self.documents: dict[str, str] = {}
        """The text that takes the place of a message's file, by the hash of that file."""
        self.taken_paths: set[str] = set()
        self.finds_every_copy = bool(texts) and not short_texts
        """Whether the texts are all that is to be erased, and not only parts of a message or a file."""
        self._renamed: dict[str, str] = {}
        self._erased_messages: dict[bytes, JsonObject | None] = {}  # None for one that stays as it is.

    def may_change(self, stored: bytes) -> bool:
        """A quick look at a commit's bytes, which spares most commits the walk. It knows nothing of other commits."""
        if self.short_texts:
            return True
        has_blocks_to_join = stored.count(b'"type":"text"') + stored.count(b'"type":"thinking"') > 1
        has_files = b'"mimeType"' in stored or b'"_content"' in stored
        return has_blocks_to_join or has_files or b'"_request"' in stored or self.finder.is_in(stored.decode())

    def erase(self, record: JsonObject) -> JsonObject:
        """The very same object if nothing is erased."""
        record = walk_record(record, self)
        return _without_args(record) if record.get("toolCallId") in self.call_ids else record

    def text(self, text: str) -> str:
        return self.replacement if text in self.short_texts else self.finder.replaced(text)

    def whole_message(self, fields: JsonObject, walk: Walk) -> JsonObject:
        """A run's events repeat each message. What becomes of one with files depends on the documents read so far."""
        data, erased = encode(fields), self._erased_messages
        if len(data) > _REMEMBERED_MESSAGE_BYTES or b'"mimeType"' in data:
            return cast(JsonObject, walk(fields, self))
        if data not in erased:
            if len(erased) >= _REMEMBERED_MESSAGES:
                erased.clear()
            erased[data] = None if (new := walk(fields, self)) is fields else new
        return erased[data] or fields

    def identifier(self, name: str, value: str) -> None:
        if name in _CHOSEN_BY_CALLERS and self.text(value) is not value:
            self.kept.add(name)

    def path(self, path: str) -> str:
        """A file keeps a name of its own, even if the text was all that told it from another."""
        if path not in self.short_texts and self.text(path) is not path and path not in self._renamed:
            folder, _, name = ("/" + self.finder.replaced(path, "redacted").strip("/")).rpartition("/")
            new, count = f"{folder}/{name}", 1
            while new in self.taken_paths:
                new = f"{folder}/{(count := count + 1)}-{name}"
            self.taken_paths.add(new)
            self._renamed[path] = new
        return self._renamed.get(path, path)

    def struct(self, kind: type, before: JsonObject, after: JsonObject) -> JsonObject:
        if name := _SIGNATURES.get(kind):
            # A signature may hold what it signs. That of a call stays if it can, since some models insist on it.
            is_stale = after is not before and kind is not ToolCall
            if name in after and (is_stale or self.text(after[name]) is not after[name]):
                return with_changes(after, {}, without=(name,))
        elif kind is File:
            return self._file(before, after)
        elif issubclass(kind, ImageContent) and self.documents:
            text = self.documents.get(sha256(b64decode(after["data"])).hexdigest())
            return after if text is None else {"type": "text", "text": text}
        elif kind is SendCommand:
            return with_changes(after, {"fields": walk_as(SESSION_COMMANDS[after["name"]], after["fields"], self)})
        elif kind is notes.Answered:
            texts = {
                name: [walk_json(item, self) for item in items]
                for name, items in after["reply"].items()
                if isinstance(items, list) and not name.endswith("Ids")
            }
            return with_changes(after, {"reply": after["reply"] | texts})
        for name in ("content", "written"):
            if isinstance(blocks := after.get(name), list) and len(blocks) > 1:
                after = with_changes(after, {name: self._across(blocks)})
        return after

    def _across(self, blocks: list[JsonObject]) -> list[JsonObject]:
        """A block keeps its text in the field that has the name of its type."""
        blocks = blocks.copy()
        for types in (("text",), ("thinking",), ("text", "thinking")):
            places = [place for place, block in enumerate(blocks) if block["type"] in types]
            texts = [blocks[place][blocks[place]["type"]] for place in places]
            if self.text(whole := "".join(texts)) is not whole:
                for place, old, new in zip(places, texts, self.finder.replaced_across(texts), strict=True):
                    if new != old:
                        kind = blocks[place]["type"]
                        blocks[place] = with_changes(blocks[place], {kind: new}, without=(f"{kind}Signature",))
        return blocks

    def _file(self, before: JsonObject, after: JsonObject) -> JsonObject:
        """A document's bytes cannot be edited, so its text takes their place."""
        if not (data := b64decode(after["data"])):
            return after  # It is in the workspace.
        text = self.documents.get(sha256(data).hexdigest())
        if text is None:
            stored = data.decode(errors="surrogateescape")
            is_plain = "extracted" not in after and after["mimeType"] != PDF
            found = (cleaned := self.text(stored)) is not stored
            if is_plain and found:
                text = cleaned
            elif after.get("extracted") != before.get("extracted") or (found and self.may_search_binaries):
                text = after.get("extracted", {}).get("text", self.replacement)
            else:
                return after
        data = text.encode(errors="replace")
        changes: JsonObject = {"data": b64encode(data).decode(), "mimeType": "text/plain"}
        return with_changes(after, changes | ({"size": len(data)} if "size" in after else {}), ("extracted",))

    @property
    def may_search_binaries(self) -> bool:
        return all(len(text) >= SHORTEST_QUOTE for text in self.finder.texts)


class MessageEraser(Eraser):
    """Erases the message that an event holds, with the copies of it that other records have."""

    def __init__(self, event: JsonObject, replacement: str) -> None:
        self.event, self.message = event, _message_in(event)
        calls = [block for block in self.message.get("content", ()) if block["type"] == "toolCall"]
        texts = {text for text in _texts_of(self.message) if text.strip() and text != replacement}
        quotes = {text for text in texts if len(text) >= SHORTEST_QUOTE and text not in replacement}
        # Only a call or a result can be a sub-agent's own task or answer.
        short_texts = frozenset(texts - quotes if calls or "toolCallId" in self.message else ())
        super().__init__(sorted(quotes), replacement, tuple(call["id"] for call in calls), short_texts)
        self.finds_every_copy = False
        self.uploads = frozenset(file["path"] for file in self.message.get("files", ()) if "path" in file)
        self._record: JsonObject = {"type": ""}
        self._in_its_turn = False

    def may_change(self, stored: bytes) -> bool:
        return True

    def erase(self, record: JsonObject) -> JsonObject:
        self._record, kind, message = record, record["type"], self.message
        if kind == "message_start" and record["message"]["role"] == "assistant":
            self._in_its_turn = False
        if self._is_the_event(record):
            self._in_its_turn = message["role"] == "assistant"
            if kind == "compaction_end":
                return with_changes(record, {"result": record["result"] | {"summary": self.replacement}})
            if kind == "session_rewound":
                return with_changes(record, {"summary": self.replacement})
        record = walk_record(record, self)
        if self._in_its_turn:
            return self._without_answer(record)
        if kind == "queue_update" and message.get("inputId") in record["inputIds"]:
            texts, split = record["steering"] + record["followUp"], len(record["steering"])
            texts[record["inputIds"].index(message["inputId"])] = self.replacement
            return with_changes(record, {"steering": texts[:split], "followUp": texts[split:]})
        if kind == "bash_started" and record["command"] == message.get("command"):
            return with_changes(record, {"command": self.replacement})
        if "toolCallId" in message and record.get("toolCallId") == message["toolCallId"]:
            return self._without_result(record)
        return record

    def text(self, text: str) -> str:
        """Elsewhere, the same words belong to other messages."""
        if text in self.short_texts:
            effect = self._record["effect"]["body"] if self._record["type"] == "_effect" else {}
            return self.replacement if effect.get("callId") in self.call_ids else text
        return super().text(text) if self._record["type"] in _QUOTING_NOTES else text

    def whole_message(self, fields: JsonObject, walk: Walk) -> JsonObject:
        """What becomes of a message depends on the record that holds it."""
        return cast(JsonObject, walk(fields, self))

    def struct(self, kind: type, before: JsonObject, after: JsonObject) -> JsonObject:
        if before.get("role") == self.message["role"] and self._is_a_copy(before):
            return self._blank(before)
        return super().struct(kind, before, after)

    def _is_the_event(self, record: JsonObject) -> bool:
        return all(record.get(name) == self.event[name] for name in ("seq", "sessionId"))

    def _is_a_copy(self, message: JsonObject) -> bool:
        record = self._record
        if message["role"] == "user":
            return bool(message["inputId"] == self.message["inputId"])
        if record["type"] in ("message_end", "message_added", "message_imported"):
            return self._is_the_event(record)
        return message == self.message and record.get("runId") in (None, self.event.get("runId"))

    def _blank(self, message: JsonObject) -> JsonObject:
        """Its calls stay, with no arguments, since their results follow."""
        changes: JsonObject = {name: self.replacement for name in ("command", "output", "summary") if name in message}
        if "content" in message:
            calls = [
                {"type": "toolCall", "id": block["id"], "name": block["name"], "arguments": {}}
                | {name: block[name] for name in ("thoughtSignature",) if name in block}
                for block in message["content"]
                if block["type"] == "toolCall"
            ]
            changes["content"] = [{"type": "text", "text": self.replacement}, *calls]
        if page_context_of(metadata := message.get("metadata", {})):
            changes["metadata"] = metadata | {"frontEnd": with_changes(metadata["frontEnd"], {}, ("context",))}
        return with_changes(message, changes, ("files", "details", "written", "providerSteps"))

    def _without_answer(self, record: JsonObject) -> JsonObject:
        if record["type"] == "_output":
            return with_changes(record, {"output": self.replacement})
        if record["type"] == "input_finished" and record.get("runId") == self.event.get("runId"):
            blanks: JsonObject = {name: self.replacement for name in ("text", "output") if name in record}
            return with_changes(record, blanks, ("citations",))
        return _without_args(record) if record.get("toolCallId") in self.call_ids else record

    def _without_result(self, record: JsonObject) -> JsonObject:
        if "resolution" in record:
            resolution = record["resolution"]
            return with_changes(record, {"resolution": resolution | {"result": self._blank(resolution["result"])}})
        if record.get("runId") == self.event.get("runId") and "result" in record:
            is_same = record["result"]["content"] == self.message["content"]
            return with_changes(record, {"result": self._blank(record["result"])}) if is_same else record
        return record


def _without_args(record: JsonObject) -> JsonObject:
    return with_changes(record, {"args": {}}) if "args" in record else record


def _message_in(event: JsonObject) -> JsonObject:
    typed = ev.typed_event(event)
    if message := typed.message if isinstance(typed, ev.InputAccepted | ev.InputEdited) else message_of(typed):
        return event.get("message") or msgspec.to_builtins(message)  # type: ignore[no-any-return]
    raise CommandError(
        "invalid_request",
        f"Event {event['seq']} is a {event['type']}, which is no message. "
        "Give the `seq` of a message as get_messages shows it, or that of an input_accepted.",
    )


def _texts_of(message: JsonObject) -> Iterator[str]:
    yield from (message[name] for name in ("command", "output", "summary") if name in message)
    for block in message.get("content", ()):
        yield from strings_in([block.get(name) for name in ("text", "thinking", "arguments")])
