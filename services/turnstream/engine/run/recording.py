"""The exact text of each request to a model, kept in the log at a small cost.

A request repeats the one before it, and its new texts are in the log already. So it is cut into *parts*, each either
literal text or the number of a *piece*: a string in a message of the context. A note then says only how to make these
parts from those of the last request, which the state holds. Being in the log, a recording goes wherever the session
does: into a fork, an archive or an export, and away with a delete.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256

import msgspec

from turnstream.engine import notes
from turnstream.engine.state import RequestPart, State
from turnstream.engine.step import Step
from turnstream.protocol import messages as msg
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import encode, strings_in

PIECES_PER_MESSAGE = 1_000
"""A piece's number is its message's seq times this, plus its position in `_strings_of`. Both are stored format."""

NO_DIGEST = "redacted"
"""Stands for a digest that a redaction has taken out, since it would let anyone guess what was erased."""

_SHORTEST_CHARS = 8  # A reference to anything shorter saves nothing.
_TAIL_CHARS = 48
_JSON_STRING = re.compile(r'"([^"\\]*(?:\\.[^"\\]*)*)"')
# Literal text is cut at lines, sentences and items, so that a date in the instructions costs one sentence each time.
_EDGE = re.compile(r"(?<=\\n|\. |\},)")


def record(step: Step, body: bytes) -> str:
    """Note the request that the open answer was asked with, and return its hash."""
    text, state = body.decode(errors="replace"), step.state
    known = state.request_parts + state.request_literals
    step.note(notes.RequestRecorded(edits=edits_for(_parts(text, state), known)))
    return sha256(text.encode()).hexdigest()


def request_at(state: State) -> str:
    """The request of the answer whose `message_end` is the state's last event."""
    last = state.context[-1] if state.context else None
    answer = last.message if last and last.seq == state.seq else None
    if not isinstance(answer, msg.AssistantMessage):
        raise CommandError("not_found", f"Event {state.seq} ends no answer. Give the seq of an answer's message_end.")
    if not (answer.request_hash and state.request_parts):
        raise CommandError("not_found", "This answer has no recorded request. Set `record_requests` for later ones.")
    pieces = dict(_pieces(state))
    text = "".join(part if isinstance(part, str) else pieces.get(part, "") for part in state.request_parts)
    if answer.request_hash not in (sha256(text.encode()).hexdigest(), NO_DIGEST):
        raise CommandError("failed", "The recorded request does not have its hash. Run `turnstream verify`.")
    return text


def _parts(text: str, state: State) -> list[RequestPart]:
    """A piece is found as a whole JSON string, or at the end of one, as after a speaker's name or `data:`."""
    by_tail: dict[str, dict[str, int]] = {}
    for number, piece in _pieces(state):
        by_tail.setdefault(piece[-_TAIL_CHARS:], {}).setdefault(piece, number)
    parts: list[RequestPart] = []
    done = 0
    for found in _JSON_STRING.finditer(text):
        string = found[1]
        if not (alike := by_tail.get(string[-_TAIL_CHARS:])):
            continue
        if piece := string if string in alike else next(filter(string.endswith, alike), ""):
            parts += [*filter(None, _EDGE.split(text[done : found.end(1) - len(piece)])), alike[piece]]
            done = found.end(1)
    return [*parts, *filter(None, _EDGE.split(text[done:]))]


def edits_for(parts: list[RequestPart], known: tuple[RequestPart, ...]) -> list[RequestPart | tuple[int, int]]:
    """The parts, with each run that `known` has too given as its start and its length there."""
    places = {part: place for place, part in reversed(list(enumerate(known)))}
    edits: list[RequestPart | tuple[int, int]] = []
    index = 0
    while index < len(parts):
        start, length = places.get(parts[index], len(known)), 0
        while (
            index + length < len(parts)
            and start + length < len(known)
            and parts[index + length] == known[start + length]
        ):
            length += 1
        worth_it = length > 1 or (length and len(str(parts[index])) >= _SHORTEST_CHARS)
        edits.append((start, length) if worth_it else parts[index])
        index += length or 1
    return edits


def _pieces(state: State) -> Iterator[tuple[int, str]]:
    """Each with its number, spelled as it is inside a JSON string."""
    for entry in state.context:
        for position, string in zip(range(PIECES_PER_MESSAGE), _strings_of(entry.message), strict=False):
            if len(string) >= _SHORTEST_CHARS:
                yield entry.seq * PIECES_PER_MESSAGE + position, encode(string)[1:-1].decode()


def _strings_of(message: msg.Message) -> Iterator[str]:
    """What a request may quote of a message. Stored recordings count these, so add new ones only at the end."""
    if isinstance(message, msg.CompactionSummaryMessage | msg.BranchSummaryMessage):
        yield message.summary
    elif not isinstance(message, msg.BashExecutionMessage):
        for block in message.content:
            yield from _strings_of_block(block)
    if isinstance(message, msg.AssistantMessage):
        yield from strings_in([step.data for step in message.provider_steps or ()])
    if isinstance(message, msg.UserMessage):
        yield from (file.data if file.is_pdf else file.text for file in message.files or ())


def _strings_of_block(block: msg.Content | msg.AssistantContent) -> Iterator[str]:
    match block:
        case msg.TextContent():
            yield block.text
        case msg.ImageContent():
            yield block.data
        case msg.ToolCall():
            yield from (block.id, block.thought_signature or "", encode(block.arguments).decode())
            yield from strings_in(block.arguments)
        case msg.ThinkingContent():
            yield from (block.thinking, block.thinking_signature or "")
            with suppress(msgspec.DecodeError, RecursionError):  # Some dialects keep JSON there, and send it as such.
                yield from strings_in(msgspec.json.decode(block.thinking_signature or ""))
