"""The commands that start, feed, continue and stop a run or a shell command."""

from typing import Literal

from msgspec import field

from turnstream.protocol.commands.base import Command, Image, Label, Token, Waitable, Write
from turnstream.protocol.events import Queue
from turnstream.protocol.messages import File, ThinkingLevel
from turnstream.protocol.wire import JsonObject

AbortQueue = Literal["keep", "clear", "continue"]


class GuestRef(Command, frozen=True, kw_only=True):
    """A guest that the caller serves itself, on the session's guest subject with this token."""

    name: Token
    token: Token


class ClientTool(Command, frozen=True, kw_only=True):
    """A tool that the caller offers for one run, and whose calls it answers with `resolve`."""

    name: Token
    description: str = ""
    schema: JsonObject = field(default_factory=dict)


class Prompt(Waitable, frozen=True, kw_only=True):
    """Start a run. With `streamingBehavior`, queue the message instead if a run is in progress."""

    message: str
    images: list[Image] | None = None
    actor: Label | None = None
    metadata: JsonObject | None = None
    streaming_behavior: Queue | None = None
    agent: str | None = None
    guest: GuestRef | None = None
    model: Label | None = None
    thinking_level: ThinkingLevel | None = None
    tools: list[ClientTool] | None = None
    output_schema: JsonObject | None = None
    files: list[File] | None = None
    instructions: str | None = None


class _Enqueue(Write, frozen=True, kw_only=True):
    message: str
    images: list[Image] | None = None
    actor: Label | None = None
    metadata: JsonObject | None = None
    files: list[File] | None = None


class Steer(_Enqueue, frozen=True, kw_only=True):
    """Queue a message for the next model call."""


class FollowUp(_Enqueue, frozen=True, kw_only=True):
    """Queue a message for when the agent would otherwise stop."""


class ClearQueue(Write, frozen=True, kw_only=True):
    """Empty both queues, or drop only these inputs from them."""

    input_ids: list[str] | None = None


class EditInput(Write, frozen=True, kw_only=True):
    """Replace the text of a queued input. It keeps its id, its place and all else that it holds."""

    input_id: str
    message: str
    actor: Label | None = None


class RunInput(Waitable, frozen=True, kw_only=True):
    """Start a run whose prompt is an input that was left in a queue."""

    input_id: str


class Abort(Waitable, frozen=True, kw_only=True):
    """Stop the run, compaction or rewind in progress."""

    run_id: str | None = None
    queue: AbortQueue = "keep"


class AbortRetry(Write, frozen=True, kw_only=True):
    """Give up a retry that is waiting."""


class AbortBash(Write, frozen=True, kw_only=True):
    """Kill the shell command in progress."""


class ResumePending(Waitable, frozen=True, kw_only=True):
    """Continue the incomplete run, if there is one."""

    agent: str | None = None
    guest: GuestRef | None = None
    model: Label | None = None
    thinking_level: ThinkingLevel | None = None


class Bash(Waitable, frozen=True, kw_only=True):
    """Run a shell command on the agent's worker."""

    command: Label
    id: str | None = None
    exclude_from_context: bool = False


class Retry(Waitable, frozen=True, kw_only=True):
    """Go on with the last run, if it failed, from where it stopped."""
