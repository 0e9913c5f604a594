"""The commands that end a wait, or set a timer."""

from datetime import datetime
from typing import Annotated, Any, TypedDict

from msgspec import Meta

from turnstream.protocol.commands.base import Allow, Image, Label, Time, Write, command
from turnstream.protocol.limits import MAX_DELAY_S
from turnstream.protocol.messages import TextContent
from turnstream.protocol.replies import Done, Scheduled
from turnstream.protocol.wire import JsonObject


@command("approve", Done, tokens=Allow("approvalId allow actor reason", apart="args"))
class Approve(Write, frozen=True, kw_only=True):
    """Answer an approval. `args` replace the call's own."""

    approval_id: str
    allow: bool
    actor: Label | None = None
    reason: str | None = None
    args: JsonObject | None = None


# `jobs` is no field, but a kind of wait.
@command("resolve", Done, tokens=Allow("waitId content details isError actor", apart="jobs"))
class Resolve(Write, frozen=True, kw_only=True):
    """Give a waiting call its result."""

    wait_id: str
    content: str | list[TextContent | Image]
    details: Any = None
    is_error: bool = False
    actor: Label | None = None


@command(
    "schedule",
    Scheduled,
    tokens=Allow("timerId message at afterS cron timezone cancelOnInput actor metadata", own_inputs=True),
)
class Schedule(Write, frozen=True, kw_only=True):
    """Set a timer, or replace the one with this id. Give one of `at` (Unix ms, or RFC 3339), `afterS` and `cron`."""

    timer_id: Label
    message: str
    at: Time | None = None
    after_s: Annotated[float, Meta(ge=0, le=MAX_DELAY_S)] | None = None
    cron: str | None = None
    timezone: Label | None = None
    cancel_on_input: bool = False
    actor: Label | None = None
    metadata: JsonObject | None = None


class TimerOptions(TypedDict, total=False):
    """The fields of `Schedule`, as keywords in Python."""

    at: int | datetime | None
    after_s: float | None
    cron: str | None
    timezone: str | None
    cancel_on_input: bool
    actor: str | None
    metadata: JsonObject | None


@command("unschedule", Done, tokens=Allow("timerId", own_inputs=True))
class Unschedule(Write, frozen=True, kw_only=True):
    """Cancel a timer, if it is still set."""

    timer_id: Label
