import sqlite3
from contextlib import closing, suppress

import pytest

import turnstream
from tests.support.waiting import until
from turnstream.agents import load_config


@pytest.fixture
async def client(programs):
    """What `turnstream serve` hosts with no configuration."""
    async with turnstream.serve(load_config(None).agents.values(), nats=programs.server.url) as client:
        yield client


def rows(path, query):
    with closing(sqlite3.connect(path)) as database, suppress(sqlite3.OperationalError):  # No table yet.
        return database.execute(query).fetchall()


async def test_the_auditor_holds_the_whole_log_and_its_last_hash(programs, client, tmp_path):
    await programs.start("audit_consumer.py", tmp_path / "audit.db")
    session = await client.create_session()
    await session.run("2 + 3?")
    log = [(event.seq, event.type) for event in await session.events()]

    await until(lambda: rows(tmp_path / "audit.db", "SELECT seq, type FROM events ORDER BY seq") == log)

    [(last_hash,)] = rows(tmp_path / "audit.db", "SELECT hash FROM events ORDER BY seq DESC LIMIT 1")
    assert last_hash == (await session.get_state()).hash


async def test_a_plain_nats_client_streams_a_run_without_the_package(programs, client):
    without_turnstream = (
        "import runpy, sys; sys.modules['turnstream'] = None; runpy.run_path('plain_nats.py', {}, '__main__')"
    )

    output = await programs.run("-c", without_turnstream, "What is 2 + 3?")

    assert output.splitlines() == [
        'add({"a": 2, "b": 3})',
        "[demo: not a language model] The add tool returned: 5",
        "completed",
    ]


@pytest.mark.slow
async def test_a_refund_approved_after_a_restart_of_everything_and_an_archive_is_made_once(programs, tmp_path):
    async def start_everything():
        services = await programs.start("-m", "turnstream", "serve", "--config", "refund/turnstream.toml")
        payments = await programs.start("refund/payments.py", tmp_path / "ledger.db")
        assert await programs.next_line(payments) == "Serving refunds.\n"
        await until(hosted, timeout_s=60)
        return services, payments

    async def hosted():
        with suppress(turnstream.CommandError):
            return await client.agents()

    async def archived():
        return [session async for session in client.sessions(archived=True)]

    async with turnstream.connect(programs.server.url) as client:
        before = await start_everything()
        assert await programs.run("refund/desk.py", "ask", 7) == "refund {'order': 7} waits for approval.\n"
        await programs.kill(*before)
        programs.server.kill()
        programs.server.start()
        _, payments = await start_everything()
        [waiting] = await until(archived, timeout_s=60)
        assert waiting.status == "awaiting_approval"
        assert rows(tmp_path / "ledger.db", "SELECT order_id FROM refunds") == []

        assert (await programs.run("refund/desk.py", "approve", 7, "ann")).endswith("Order 7 is refunded.\n")

        session = await client.open_session(waiting.session_id)
        [resolved] = [event for event in await session.events() if event.type == "approval_resolved"]
        await session.approve(resolved.approval_id, allow=True, actor="ann")
        assert (resolved.actor, (await session.get_state()).status) == ("ann", "idle")

    await programs.kill(payments)
    assert await payments.stdout.read() == b"Asked to refund order 7.\n"
    assert rows(tmp_path / "ledger.db", "SELECT order_id FROM refunds") == [(7,)]
