"""Faults to plant in the services, to show that the checks notice. Each says what to put in the place of what."""

import math
from unittest.mock import AsyncMock

from msgspec.structs import replace

from turnstream.engine.run import files, inputs
from turnstream.store.lifecycle import create
from turnstream.store.tables.tenants import NO_LIMITS

_accept, _apply, _spawn = inputs.accept, files.apply, create.spawn


def _accept_twice(step, message, queue):
    """Timers and children in the background bring their inputs this way."""
    _accept(step, message, queue)
    _accept(step, replace(message, input_id=step.mint("i")), queue)


def _apply_twice(step, call, changes):
    """As it would be if a call's files were logged apart from its result, and the call ran again."""
    refusal = _apply(step, call, changes)
    for change in changes.files:
        files._put(step, change.path, change.file, call.id)
    return refusal


async def _spawn_twice(store, session_id, *rest):
    await _spawn(store, session_id, *rest)
    await _spawn(store, f"{session_id}-again", *rest)


async def _spawn_without_a_tenant(store, session_id, effect, parent, *rest):
    await _spawn(store, session_id, effect, replace(parent, tenant=None), *rest)


PLANTED = {
    "fence": {
        "turnstream.engine.run.work.check_claim": lambda *_: None,
        "turnstream.scheduling.claims.LaneClaim.held": True,
    },
    "confirmation": {"turnstream.scheduling.claims.FRESH_FOR_S": math.inf},
    "one-input": {"turnstream.engine.run.inputs.accept": _accept_twice},
    "one-child": {"turnstream.store.lifecycle.create.spawn": _spawn_twice},
    "recall": {"turnstream.engine.run.nested.Recall.take": lambda *_: None},
    "one-write": {"turnstream.engine.run.files.apply": _apply_twice},
    "kept-blobs": {"turnstream.engine.file_map.FileMap.keeps": lambda *_: False},
    "reminders": {"turnstream.store.tables.reminders.Reminders.put": AsyncMock()},
    "cascade": {"turnstream.api.commands.handlers.Handlers._delete_children": AsyncMock()},
    "tenant-limits": {"turnstream.store.tables.tenants.Tenants.limits": AsyncMock(return_value=NO_LIMITS)},
    "feed-correction": {"turnstream.store.redaction.feed.correct": AsyncMock()},
    "spend": {"turnstream.store.tables.spend.Spend.count": AsyncMock()},
    "inheritance": {"turnstream.store.lifecycle.create.spawn": _spawn_without_a_tenant},
}
"""By the safeguard that each takes away."""
