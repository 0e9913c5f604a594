"""The events that this version knows, and reading one from JSON."""

from typing import cast, get_args

import msgspec

from turnstream.protocol.events.base import UnknownEvent, UnknownLiveEvent
from turnstream.protocol.events.context import (
    CompactionEnd,
    CompactionStart,
    ContextWithheld,
    RewindFailed,
    RewindStarted,
    SessionRewound,
    SummarizationRetryAttemptStart,
    SummarizationRetryFinished,
    SummarizationRetryScheduled,
    WithheldRestored,
)
from turnstream.protocol.events.inputs import InputAccepted, InputEdited, InputFinished, QueueUpdate
from turnstream.protocol.events.runs import (
    AgentEnd,
    AgentSettled,
    AgentStart,
    AutoRetryEnd,
    AutoRetryStart,
    MessageEnd,
    MessageStart,
    MessageUpdate,
    OutputRefused,
    RunResumed,
    RunRetried,
    RunSuspended,
    ToolExecutionEnd,
    ToolExecutionStart,
    ToolExecutionUpdate,
    TurnEnd,
    TurnStart,
)
from turnstream.protocol.events.session import (
    AgentChanged,
    EntryAppended,
    InstructionsChanged,
    MessageImported,
    MetadataChanged,
    ModelChanged,
    SessionClosed,
    SessionCreated,
    SessionDeleted,
    SessionForked,
    SessionImported,
    SessionInfoChanged,
    ThinkingLevelChanged,
)
from turnstream.protocol.events.shell import BashExecutionUpdate, BashFinished, BashStarted, MessageAdded
from turnstream.protocol.events.waits import (
    ApprovalRequested,
    ApprovalResolved,
    ChainSlowed,
    TimerCancelled,
    TimerFired,
    TimerSet,
    WaitEnded,
    WaitStarted,
)
from turnstream.protocol.tolerant import read, read_unknown
from turnstream.protocol.wire import JsonObject

# The unknown events are left out of these unions, so that a program that tells the known ones apart keeps its types.
AnyLoggedEvent = (
    AgentStart
    | AgentEnd
    | AgentSettled
    | TurnStart
    | TurnEnd
    | MessageStart
    | MessageEnd
    | ToolExecutionStart
    | ToolExecutionEnd
    | QueueUpdate
    | CompactionStart
    | CompactionEnd
    | EntryAppended
    | SessionInfoChanged
    | ThinkingLevelChanged
    | AutoRetryStart
    | AutoRetryEnd
    | SummarizationRetryScheduled
    | SummarizationRetryAttemptStart
    | SummarizationRetryFinished
    | InputAccepted
    | InputEdited
    | InputFinished
    | OutputRefused
    | SessionCreated
    | SessionClosed
    | SessionForked
    | SessionImported
    | SessionRewound
    | MessageImported
    | RewindStarted
    | RewindFailed
    | SessionDeleted
    | ModelChanged
    | InstructionsChanged
    | MetadataChanged
    | AgentChanged
    | ContextWithheld
    | WithheldRestored
    | RunResumed
    | RunSuspended
    | ApprovalRequested
    | ApprovalResolved
    | WaitStarted
    | WaitEnded
    | TimerSet
    | TimerFired
    | ChainSlowed
    | TimerCancelled
    | RunRetried
    | BashStarted
    | BashFinished
    | MessageAdded
)
AnyLiveEvent = MessageUpdate | ToolExecutionUpdate | BashExecutionUpdate
AnyEvent = AnyLoggedEvent | AnyLiveEvent

EVENT_TYPES: dict[str, type[AnyEvent]] = {kind.__struct_config__.tag: kind for kind in get_args(AnyEvent)}


def typed_event(fields: JsonObject) -> AnyEvent:
    """The event that a JSON object holds. It is an unknown one if this version lacks its type, or cannot read it."""
    if kind := EVENT_TYPES.get(fields["type"]):
        try:
            return read(fields, kind)
        except msgspec.ValidationError:
            pass
    return cast(AnyEvent, read_unknown(fields, UnknownEvent if "seq" in fields else UnknownLiveEvent))
