"""Each invariant of waits, timers and sub-agents fails when the product is given the fault that it guards against."""

from itertools import count
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from tests.simulation.world import Crash, simulate
from turnstream.engine import notes
from turnstream.store.lifecycle.create import spawn

_numbers = count()


def _new_each_time(_):
    return next(_numbers)


async def _spawn_another(store, session_id, *rest):
    exists = await store.catalog.locations.get(session_id)
    await spawn(store, f"{session_id}-again" if exists else session_id, *rest)


def _nothing_noted(**_):
    return notes.Confirmed()


_FORGETFUL = SimpleNamespace(**vars(notes) | {"ChildHeard": _nothing_noted, "ChildRemoved": _nothing_noted})
_REDELIVERY = Crash(b"_delivered", "die-before", "children")
_ENDINGS = Crash(0, "freeze", "endings")

PLANTED = {
    "a tool that runs again sets its timer again": (
        ("turns.execution.fingerprint", _new_each_time),
        Crash(b"It is set.", "die-before", "waits"),
        "gave 2 inputs",
    ),
    "no reminder is kept": (
        ("store.tables.reminders.Reminders.put", AsyncMock()),
        Crash(0, "freeze", "waits"),
        "never passed",
    ),
    "a repeated effect makes a child again": (
        ("store.lifecycle.create.spawn", _spawn_another),
        _REDELIVERY,
        "made 2 children",
    ),
    "a parent forgets what it has heard": (("engine.waiting.children.notes", _FORGETFUL), _REDELIVERY, "came 2 times"),
    "a child does not report": (("engine.waiting.children.report", lambda _: None), _REDELIVERY, "came 0 times"),
    "a delete leaves the children": (
        ("api.commands.handlers.Handlers._delete_children", AsyncMock()),
        _ENDINGS,
        "which is gone",
    ),
    "an abort leaves the children": (("engine.waiting.effects.owe_command", lambda *_: None), _ENDINGS, "was not told"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "crash", "symptom"), PLANTED.values(), ids=PLANTED)
def test_the_simulation_finds_a_planted_fault(monkeypatch, fault, crash, symptom):
    monkeypatch.setattr(f"turnstream.{fault[0]}", fault[1])
    monkeypatch.setattr("tests.simulation.audit.CALM_WITHIN_S", 50)
    assert any(symptom in violation for seed in range(5) for violation in simulate(seed, crash).violations)
