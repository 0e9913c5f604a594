"""What the model has been shown of its memory, and what a memory's own state keeps."""

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.fold.rules import change_call, on, remember, run_of
from turnstream.engine.prompt.tokens import failed, tokens_in
from turnstream.engine.state import State
from turnstream.protocol import events as ev
from turnstream.protocol.messages import AssistantMessage, ToolResultMessage


def carrier(state: State) -> int | None:
    """The place in the context of the last message that is sent, unless that is the model's own."""
    for index in reversed(range(len(state.context))):
        entry = state.context[index]
        if isinstance(entry.message, AssistantMessage):
            if not failed(entry.message):
                break
        elif entry.tokens or isinstance(entry.message, ToolResultMessage):
            return index
    return None


@on
def _shown(state: State, record: ev.MemoryShown) -> None:
    if (index := carrier(state)) is not None:
        entry = state.context[index]
        tokens = entry.tokens - tokens_in(entry.memory) + tokens_in(record.text)
        state.context[index] = replace(entry, memory=record.text, tokens=tokens)


@on
def _seen(state: State, record: notes.MemorySeen) -> None:
    state.memory_seen = remember(state.memory_seen, record.path, record.version)


@on
def _looked(state: State, record: notes.MemoryLooked) -> None:
    call = run_of(state).calls[record.tool_call_id]
    change_call(state, call.id, memory_looks=call.memory_looks + record.looks)


@on
def _changing(state: State, record: notes.MemoryChanging) -> None:
    call = run_of(state).calls[record.tool_call_id]
    change_call(state, call.id, memory_changes=(*call.memory_changes, record.change))


@on
def _compacted(state: State, record: ev.CompactionEnd) -> None:
    if record.result:
        state.memory_seen = {}


@on
def _rewound(state: State, record: ev.SessionRewound) -> None:
    state.memory_seen = {}


@on
def _refused_dropped(state: State, record: notes.RefusedDropped) -> None:
    state.memory_seen = {}


@on
def _written(state: State, record: ev.FileWritten) -> None:
    if state.memory:
        state.files = state.files.forgetting_old_versions()
