"""What each dialect's file provides, and the part of reading a stream that they share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Container
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from turnstream.providers.draft import Draft
from turnstream.providers.failures import Failure
from turnstream.providers.models import Model
from turnstream.providers.request import ModelRequest

FrameT = TypeVar("FrameT")


class Part(msgspec.Struct, gc=False):
    """A part of a frame. Servers leave out, or send as null, any field at all."""


class StreamReader(ABC, Generic[FrameT]):
    """Writes one response's frames into a draft. Raises Failure for one that reports an error."""

    decoder: msgspec.json.Decoder[FrameT]
    known_events: Container[str]

    def __init__(self, request: ModelRequest, draft: Draft) -> None:
        self.request = request
        self.draft = draft
        self.whole = False  # The server has said that the answer is complete.
        self.ended = False  # It has also said that nothing follows, not even usage.

    @abstractmethod
    def read(self, frame: FrameT) -> None: ...

    def finish(self) -> None:
        if not self.whole:
            raise Failure("the stream ended before the answer did", kind="transient")
        self.draft.finish()

    def feed(self, event: bytes, data: bytes) -> None:
        if data == b"[DONE]":
            self.ended = True
        elif event == b"error":
            raise Failure.from_body(data)
        elif (frame := self._decode(event, data)) is not None:
            self.read(frame)

    def _decode(self, event: bytes, data: bytes) -> FrameT | None:
        try:
            return self.decoder.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            name = event.decode(errors="replace")
        try:
            # The standard parser takes half a surrogate pair, which a later frame may complete.
            fields = json.loads(data.decode(errors="replace"))
            name = str(fields.get("type", name)) if isinstance(fields, dict) else name
            frame: FrameT = msgspec.convert(fields, self.decoder.type, strict=False)
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            if name not in ("", "message") and name not in self.known_events:
                return None
            # Skipping it would leave a hole in the answer.
            raise Failure(f"a frame of the stream cannot be read ({error})", kind="transient") from None
        return frame


class Dialect(Protocol):
    PATH: str

    @property
    def Reader(self) -> type[StreamReader[Any]]: ...

    def headers(self, key: str) -> dict[str, str]: ...

    def request_body(self, model: Model, request: ModelRequest) -> bytes: ...
