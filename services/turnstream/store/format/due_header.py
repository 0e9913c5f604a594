"""The header on each commit that says what is due after it, so that the sweep has no log to fold."""

from typing import cast

from turnstream.engine.run import work
from turnstream.engine.state import Lane, State

DUE_HEADER = "Ts-Due"


def due_header(state: State) -> str:
    return ",".join(f"{due.lane}:{due.agent}:{due.at_ms or ''}:{due.tenant_id}".rstrip(":") for due in work.due(state))


def parse_due(header: str) -> list[work.Due]:
    parts = [f"{item}:::".split(":") for item in header.split(",") if item]
    return [work.Due(cast(Lane, lane), agent, int(at_ms or 0), whose) for lane, agent, at_ms, whose, *_ in parts]
