"""The events of an input, from when it is accepted to its answer."""

from typing import Annotated, Any, ClassVar, Literal

from turnstream.protocol.events.base import FailureCode, LoggedEvent, Outcome
from turnstream.protocol.formats import since
from turnstream.protocol.messages import Citation, Incomplete, Usage, UserMessage
from turnstream.protocol.views import a_message, an_outcome, if_own, only, shown, shown_by
from turnstream.protocol.wire import JsonObject

Queue = Literal["steer", "followUp"]


@shown("steering followUp inputIds")
class QueueUpdate(LoggedEvent, frozen=True, kw_only=True, tag="queue_update"):
    """Both queues, complete, and their inputs' ids in that order."""

    steering: list[str]
    follow_up: list[str]
    input_ids: list[str]


@shown("queue", log="outputSchema instructions", message=a_message)
class InputAccepted(LoggedEvent, frozen=True, kw_only=True, tag="input_accepted"):
    """An input is in the log. Without `queue` it is the prompt of a new run."""

    message: UserMessage
    queue: Queue | None = None
    output_schema: Annotated[JsonObject | None, since(2)] = None
    instructions: Annotated[str | None, since(2)] = None


@shown(log="actor", message=a_message)
class InputEdited(LoggedEvent, frozen=True, kw_only=True, tag="input_edited"):
    """A queued input is now this message, which has the same `inputId`. `actor` is who changed it."""

    since_format: ClassVar[int] = 2

    message: UserMessage
    actor: str | None = None


@shown_by(an_outcome)
class InputFinished(LoggedEvent, frozen=True, kw_only=True, tag="input_finished"):
    """The final answer to these inputs, or why there is none. `key`, `metadata` and `tenant` are the session's.

    `durationMs` counts from when the first of them was accepted. `agentVersion` is that of the last answer, if any.
    """

    input_ids: list[str]
    outcome: Outcome
    usage: Usage
    text: str | None = None
    error_message: str | None = None
    error_code: FailureCode | None = None
    key: str | None = None
    metadata: JsonObject | None = None
    tenant: Annotated[str | None, since(1)] = None
    output: Annotated[Any, since(2)] = None
    incomplete: Annotated[Incomplete | None, since(1)] = None
    citations: Annotated[list[Citation] | None, since(1)] = None
    agent: Annotated[str | None, since(1)] = None
    agent_version: Annotated[str | None, since(1)] = None
    duration_ms: Annotated[int | None, since(1)] = None


@shown_by(if_own(only("inputId score actor")))
class AnswerRated(LoggedEvent, frozen=True, kw_only=True, tag="answer_rated"):
    """What someone made of the answer to an input, from -1 to 1. It replaces that actor's earlier rating of it."""

    since_format: ClassVar[int] = 1

    input_id: str
    score: float
    comment: str | None = None
    actor: str | None = None


AnyInputEvent = QueueUpdate | InputAccepted | InputEdited | InputFinished | AnswerRated
