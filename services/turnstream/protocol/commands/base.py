"""What all commands share, and the types of their fields."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta

from turnstream.protocol.messages import ImageContent
from turnstream.protocol.wire import Wire

Seq = Annotated[int, Meta(ge=0, le=2**53)]
PageSize = Annotated[int, Meta(ge=1)]
Label = Annotated[str, Meta(min_length=1)]
Token = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}$(?!\n)")]
Time = Seq | Annotated[datetime, Meta(tz=True)]


class Command(Wire, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Write(Command, frozen=True, kw_only=True):
    request_id: Label | None = None
    expected_seq: Seq | None = None


class Waitable(Write, frozen=True, kw_only=True):
    wait: bool = False


class Image(ImageContent, frozen=True, kw_only=True, tag="image", forbid_unknown_fields=True):
    """An image in a command, with `data` in base64."""
