"""The commands that start, feed, continue and stop a run or a shell command, and the one that rates an answer."""

from typing import Annotated, Literal

from msgspec import Meta, field

from turnstream.protocol.commands.base import Allow, Command, Image, Label, Token, Waitable, Write, command
from turnstream.protocol.events import Queue
from turnstream.protocol.messages import File, ThinkingLevel
from turnstream.protocol.replies import (
    Accepted,
    BashResult,
    Cleared,
    Done,
    Finished,
    NothingPending,
    Queued,
    Resumed,
    ResumedAndFinished,
)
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


@command(
    "prompt",
    Accepted,
    Finished,
    tokens=Allow(
        "message images actor metadata wait streamingBehavior", apart="model thinkingLevel tools files", by_default=True
    ),
)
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


@command("steer", Queued, tokens=Allow("message images actor metadata", apart="files", by_default=True))
class Steer(_Enqueue, frozen=True, kw_only=True):
    """Queue a message for the next model call."""


@command("follow_up", Queued, tokens=Allow("message images actor metadata", apart="files", by_default=True))
class FollowUp(_Enqueue, frozen=True, kw_only=True):
    """Queue a message for when the agent would otherwise stop."""


@command("clear_queue", Cleared, tokens=Allow(apart="inputIds", own_inputs=True))
class ClearQueue(Write, frozen=True, kw_only=True):
    """Empty both queues, or drop only these inputs from them."""

    input_ids: list[str] | None = None


@command("edit_input", Done, tokens=Allow("inputId message actor", own_inputs=True))
class EditInput(Write, frozen=True, kw_only=True):
    """Replace the text of a queued input. It keeps its id, its place and all else that it holds."""

    input_id: str
    message: str
    actor: Label | None = None


@command("run_input", Accepted, Finished, tokens=Allow("inputId wait", own_inputs=True))
class RunInput(Waitable, frozen=True, kw_only=True):
    """Start a run whose prompt is an input that was left in a queue."""

    input_id: str


@command("rate", Done, tokens=Allow("inputId score comment actor", by_default=True))
class Rate(Write, frozen=True, kw_only=True):
    """Rate the answer to an input, from -1 (bad) to 1 (good). The model never sees it."""

    input_id: str
    score: Annotated[float, Meta(ge=-1, le=1)]
    comment: str | None = None
    actor: Label | None = None


@command("abort", Done, tokens=Allow("wait runId", apart="queue", by_default=True))
class Abort(Waitable, frozen=True, kw_only=True):
    """Stop the run, compaction or rewind in progress."""

    run_id: str | None = None
    queue: AbortQueue = "keep"


@command("abort_retry", Done, tokens=Allow())
class AbortRetry(Write, frozen=True, kw_only=True):
    """Give up a retry that is waiting."""


@command("abort_bash", Done, tokens=Allow())
class AbortBash(Write, frozen=True, kw_only=True):
    """Kill the shell command in progress."""


@command(
    "resume_pending", NothingPending, Resumed, ResumedAndFinished, tokens=Allow("wait", apart="model thinkingLevel")
)
class ResumePending(Waitable, frozen=True, kw_only=True):
    """Continue the incomplete run, if there is one."""

    agent: str | None = None
    guest: GuestRef | None = None
    model: Label | None = None
    thinking_level: ThinkingLevel | None = None


@command("bash", Done, BashResult)
class Bash(Waitable, frozen=True, kw_only=True):
    """Run a shell command on the agent's worker."""

    command: Label
    id: str | None = None
    exclude_from_context: bool = False


@command("retry", Accepted, Finished, tokens=Allow("wait"))
class Retry(Waitable, frozen=True, kw_only=True):
    """Go on with the last run, if it failed, from where it stopped."""
