"""Workers that die, freeze, are slow or are told to stop."""

import asyncio
import shlex
import signal

import pytest

from tests.recovery.deployment import PATIENCE_S, deployed, done_by
from tests.store import raw
from tests.support.waiting import until
from turnstream.engine.run.work import MAX_LOSSES
from turnstream.scheduling.consumer import LEASE_S


@pytest.fixture
async def site(nats_url, namespace, tmp_path):
    async with deployed(nats_url, namespace, tmp_path) as deployment:
        await deployment.run_here("api", "fanout")
        yield deployment


async def exit_status(worker):
    await until(lambda: worker.process.poll() is not None, what="the worker to exit", timeout_s=PATIENCE_S)
    return worker.process.returncode


async def test_after_a_kill_only_the_interrupted_call_runs_again_and_with_the_same_key(site):
    workers = await site.start("turns", "turns")
    session = await site.session("call quick")
    victim = await site.begin(session, "outer")
    await site.send(f"{session}.follow_up", message="and then this")
    [survivor] = set(workers) - {victim}

    victim.kill()
    first, second = await site.executed("outer", times=2)
    site.open_gate()

    assert await site.settled(session) == ["completed"] * 3
    assert first["key"] == second["key"]
    assert len({first["key"], *(entry["key"] for entry in site.executions("quick"))}) == 3
    assert len(site.executions("quick")) == 2
    assert (await site.results(session))[1:] == [done_by(victim), done_by(survivor)]
    assert len(await site.events(session, "entry_appended")) == len(await site.events(session, "run_resumed")) == 1


@pytest.mark.slow
async def test_after_a_kill_an_at_most_once_call_and_a_shell_command_are_reported_as_unknown(site):
    [victim] = await site.start("turns")
    session, ran = await site.session(), site.folder / "ran"
    # It ends with its worker, since nothing would be left to end it.
    command = f"echo ran >> {shlex.quote(str(ran))}; while kill -0 $PPID; do sleep 0.1; done"
    await site.begin(session, "once")
    await site.send(f"{session}.bash", command=command)
    await until(ran.exists, what="the command to run")

    victim.kill()
    await site.start("turns")
    [shell] = await until(lambda: site.events(session, "bash_finished"), what="its end", timeout_s=PATIENCE_S)

    assert await site.settled(session) == ["completed"]
    assert "outcome is unknown" in (await site.events(session, "input_finished"))[0]["text"]
    assert "outcome is unknown" in shell["message"]["output"]
    assert (len(site.executions("once")), ran.read_text()) == (1, "ran\n")


@pytest.mark.slow
async def test_a_frozen_worker_is_replaced_and_writes_nothing_when_it_wakes(site):
    workers = await site.start("turns", "turns")
    session = await site.session()
    frozen = await site.begin(session, "writer")
    [successor] = set(workers) - {frozen}
    frozen.signal(signal.SIGSTOP)
    await site.executed("writer", times=2)

    # It wakes with a result in hand while the call is still open, so only the fence can stop it.
    successor.signal(signal.SIGSTOP)
    before = await site.send(f"{session}.get_commits")
    site.open_gate()
    frozen.signal(signal.SIGCONT)
    await site.executed("writer ended")
    assert await site.send(f"{session}.get_commits") == before
    successor.signal(signal.SIGCONT)

    assert await site.settled(session) == ["completed"]
    assert await site.results(session) == [done_by(successor)]
    assert [event["entry"]["data"] for event in await site.events(session, "entry_appended")] == [successor.process.pid]


@pytest.mark.slow
async def test_a_tool_slower_than_the_lease_runs_once_though_another_worker_is_sent_its_session(site):
    await site.start("turns", "turns")
    session, namespace = await site.session(), site.api.namespace
    worker = await site.begin(session, "blocking")
    for _ in range(6):
        await site.api.nc.jetstream().publish(f"{namespace}.turns.default.{session}.turn")

    await asyncio.sleep(1.5 * LEASE_S)  # The passing of this time is what is tested.
    site.open_gate()

    assert await site.settled(session) == ["completed"]
    assert (len(site.executions("blocking")), await site.results(session)) == (1, [done_by(worker)])
    assert await site.events(session, "run_resumed") == []

    async def queue_is_empty():
        return not await raw.messages(site.api.nc, f"{namespace.upper()}_TURNS")

    await until(queue_is_empty, what="the items to be acknowledged")


@pytest.mark.slow
async def test_a_worker_with_a_blocked_loop_keeps_its_run_until_it_is_frozen(site):
    workers = await site.start("turns", "turns")
    session = await site.session()
    await site.send(f"{session}.prompt", message="call hogging")
    blocked = site.processes[(await site.executed("blocking"))[0]["pid"]]
    [other] = set(workers) - {blocked}

    await asyncio.sleep(2 * LEASE_S)  # The passing of this time is what is tested.
    assert await site.events(session, "run_resumed") == []

    blocked.signal(signal.SIGSTOP)
    await site.executed("blocking", times=2)
    site.open_gate()
    assert await site.settled(session) == ["completed"]
    assert await site.results(session) == [done_by(other)]
    blocked.signal(signal.SIGCONT)
    await until(lambda: "The tool hogging blocked the event loop" in blocked.log.read_text(), what="the warning")


@pytest.mark.slow
async def test_a_run_that_kills_its_workers_fails_visibly_and_the_session_goes_on(site):
    await site.start("turns")
    session = await site.session()
    await site.send(f"{session}.prompt", message="call fatal")

    for deaths in range(1, MAX_LOSSES + 1):
        await exit_status(site.processes[(await site.executed("fatal", deaths))[-1]["pid"]])
        await site.start("turns")
        await site.send(f"{session}.resume_pending")  # Saves waiting for each lease to run out.

    assert await site.settled(session) == ["failed"]
    [failure] = await site.events(session, "input_finished")
    assert (failure["errorCode"], len(site.executions("fatal"))) == ("workers_lost", MAX_LOSSES)
    await site.run(session, "call quick")


@pytest.mark.slow
async def test_sigterm_ends_a_worker_whose_tool_will_not_stop(site):
    await site.start("turns", drain_s=0)
    worker = await site.begin(await site.session(), "clinging")
    worker.signal(signal.SIGTERM)
    assert await exit_status(worker) == 0
    assert "The tool clinging did not stop when cancelled" in worker.log.read_text()


async def test_sigterm_lets_a_running_turn_finish(site):
    [worker] = await site.start("turns")
    session = await site.session()
    await site.begin(session, "gated")

    worker.signal(signal.SIGTERM)
    await until(lambda: "Stopping" in worker.log.read_text(), what="the worker to begin draining")
    site.open_gate()

    assert await exit_status(worker) == 0
    assert await site.settled(session) == ["completed"]
    assert await site.results(session) == [done_by(worker)]


async def test_sigterm_hands_over_a_turn_that_outlasts_the_drain(site):
    workers = await site.start("turns", "turns", drain_s=0.1)
    session = await site.session()
    leaver = await site.begin(session, "gated")
    [successor] = set(workers) - {leaver}

    leaver.signal(signal.SIGTERM)
    assert await exit_status(leaver) == 0
    site.open_gate()

    assert await site.settled(session) == ["completed"]
    assert await site.results(session) == [done_by(successor)]
    commits = "".join((await site.send(f"{session}.get_commits"))["commits"])
    assert '"handover"' in commits and '"lost"' not in commits


async def test_an_abort_settles_a_run_whose_only_worker_is_dead(site):
    await site.start("turns")
    session = await site.session()
    (await site.begin(session, "gated")).kill()

    await site.send(f"{session}.abort", wait=True)

    assert await site.settled(session) == ["aborted"]


async def test_the_sweep_starts_a_run_whose_work_item_was_lost(site):
    [first] = await site.start("turns")
    first.signal(signal.SIGTERM)
    await exit_status(first)
    session = await site.session()
    await site.send(f"{session}.prompt", message="call quick")
    await raw.api(site.api.nc, f"STREAM.PURGE.{site.api.namespace.upper()}_TURNS")

    await site.start("turns")

    assert await site.settled(session) == ["completed"]
