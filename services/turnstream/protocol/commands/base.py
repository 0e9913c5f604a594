"""What all commands share, the types of their fields, and how a command is declared."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, NamedTuple, TypeVar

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


class Allow(NamedTuple):
    """What a session token may send of a command. A field that is not named here is for the main token alone.

    What reaches past the session is never allowed. Nor is an uploaded request (`put_blob`, `ref`), whose fields could
    not be checked.
    """

    fields: str = ""
    """Those that come with the command, besides a write's `requestId` and `expectedSeq`."""
    apart: str = ""
    """Those that a token's `allow` has to name apart, as in `prompt.model`."""
    by_default: bool = False
    """A token with no `allow` has it. So it must not decide, destroy, cost more or speak for someone else."""
    past_any_view: bool = False
    """It answers with stored bytes, which no view can be applied to."""
    own_inputs: bool = False
    """It acts only on the inputs and timers that the token itself has sent."""


class Declaration(NamedTuple):
    kind: type[Command]
    replies: tuple[type[Wire], ...]
    root: bool
    read_only: bool
    tokens: Allow | None


COMMANDS: dict[str, Declaration] = {}
"""By name, which is also the last part of the command's subject and of its route."""

_Kind = TypeVar("_Kind", bound=type[Command])


def command(
    name: str, *replies: type[Wire], root: bool = False, read_only: bool = False, tokens: Allow | None = None
) -> Callable[[_Kind], _Kind]:
    """Declare a command. Where `wait` changes the reply, the last of `replies` is the waited one.

    A `root` command is sent to no session. One that is `read_only` is open to those who may only read. Without
    `tokens`, no session token may send it.
    """

    def declare(kind: _Kind) -> _Kind:
        if name in COMMANDS:
            raise TypeError(f"Two commands are named {name!r}.")
        COMMANDS[name] = Declaration(kind, replies, root, read_only, tokens)
        return kind

    return declare
