"""A blob's first chunk is written last, so a crash can leave chunks that belong to no whole blob."""

import pytest

from tests.redaction.conftest import CARD, redact
from turnstream.store.log import snapshots


async def leave_chunk(rig, session, kind, name, index):
    subject = rig.store.names.subject("blobs", session, kind, name, str(index))
    await rig.store.streams.publish(subject, f"My card is {CARD}.".encode())


@pytest.mark.parametrize(
    ("kind", "name"),
    [("segment", "1_3_9_700000_abcdef_origin"), ("snapshot", snapshots.key()), ("snapshot", "of-another-version")],
    ids=["segment", "snapshot", "older snapshot"],
)
async def test_a_redaction_erases_a_blob_that_was_left_half_written(rig, holders, kind, name):
    session = await rig.session(f"My card is {CARD}.")
    await leave_chunk(rig, session, kind, name, 2)

    await redact(rig, session)

    assert await holders() == []


async def test_a_redaction_erases_what_lies_past_the_end_of_its_own_snapshot(rig, holders, monkeypatch):
    session = await rig.session(f"My card is {CARD}.")
    await leave_chunk(rig, session, "snapshot", snapshots.key(), 1)
    monkeypatch.setattr("turnstream.store.tables.segments.TARGET_BYTES", 1_000)  # A long log gets one at once.

    await redact(rig, session)

    assert await holders() == []
    assert await snapshots.load(rig.store.blobs, session)
