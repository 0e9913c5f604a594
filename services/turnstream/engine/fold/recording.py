"""Recorded requests. `engine/run/recording.py` explains their parts."""

from turnstream.engine import notes
from turnstream.engine.fold.rules import on
from turnstream.engine.state import RequestPart, State

# Edits count places in these literals, so both limits are stored format.
KEPT_LITERALS = 1_024
KEPT_LITERAL_CHARS = 1_024


@on
def _request_recorded(state: State, record: notes.RequestRecorded) -> None:
    known = state.request_parts + state.request_literals
    parts: list[RequestPart] = []
    for edit in record.edits:
        parts += known[edit[0] : edit[0] + edit[1]] if isinstance(edit, tuple) else [edit]
    new = [edit for edit in record.edits if isinstance(edit, str) and len(edit) <= KEPT_LITERAL_CHARS]
    state.request_parts, state.request_literals = tuple(parts), (*state.request_literals, *new)[-KEPT_LITERALS:]
