"""The simulation is only as good as its server."""

import asyncio
import random

import pytest

from tests.simulation.loop import Process, VirtualLoop
from tests.simulation.network import Connection, Faults, Network
from turnstream.bus.connection import open_connection
from turnstream.bus.core import Bus, NoAnswer
from turnstream.bus.pulls import Delivery, Puller
from turnstream.bus.streams import EXPECTED_SEQ, EXPECTED_SUBJECT_SEQ, Conflict, NoStream, Streams


async def answers_to_random_calls(nc, namespace):
    bus = Bus(nc)
    await bus.open()
    streams, rng, answers, last_seq = Streams(bus, replicas=1), random.Random(1), [], 0

    async def publish(subject, headers):
        return streams.acknowledged(await streams.send(subject, b"data", headers))

    for _ in range(600):
        kind = rng.choice(("table", "plain"))
        name, subject = f"{namespace}-{kind}", f"{namespace}.{kind}.{rng.choice('abcde')}"
        everything, seq = f"{namespace}.{kind}.>", max(1, last_seq - rng.randrange(4))
        ids = {"Nats-Msg-Id": str(rng.randrange(5))}
        call, *args = rng.choice(
            [
                (
                    lambda *args: streams.create(*args[:2], max_msgs_per_subject=args[2]),
                    name,
                    everything,
                    _LIMITS[kind],
                ),
                (streams.drop, name) if rng.random() < 0.2 else (streams.last_seq, name),
                (publish, subject, None),
                (publish, subject, {EXPECTED_SEQ: str(rng.choice((0, seq)))}),
                (publish, subject, {EXPECTED_SUBJECT_SEQ: str(rng.choice((0, seq)))}),
                (publish, subject, ids),
                (publish, subject, {"Nats-Expected-Last-Msg-Id": str(rng.randrange(5))}),
                (streams.last, name, subject),
                (streams.next, name, rng.choice((subject, everything)), seq),
                (streams.at, name, range(seq, seq + 3)),
                (streams.subjects, name, everything),
                (streams.remove, name, seq),
                (streams.purge, name, subject),
                (streams.purge_through, name, everything, max(seq, 1)),
            ]
        )
        try:
            answer = await call(*args)
        except (Conflict, NoAnswer, NoStream) as error:
            answer = type(error)
        last_seq = answer if isinstance(answer, int) else last_seq
        answers.append((call.__name__, args, _comparable(answer)))
    await bus.close()
    return answers


_LIMITS = {"table": 1, "plain": -1}


def _comparable(answer):
    if isinstance(answer, list):
        return sorted(map(_comparable, answer))
    return (*answer[:3], answer.header("Nats-Msg-Id")) if isinstance(answer, tuple) else answer


async def deliveries_of_a_work_queue(nc, namespace):
    bus = Bus(nc)
    await bus.open()
    streams, rng, name, held, answers = Streams(bus, replicas=1), random.Random(1), f"{namespace}-work", [], []
    await streams.create(name, f"{namespace}.work.>", retention="workqueue")
    await streams.ensure_consumer(name, "ours", filter_subject=f"{namespace}.work.ours.>", ack_wait=600 * 10**9)
    puller = Puller(nc, streams.api_prefix, name, "ours", held.append)
    await puller.open()

    async def counts():
        """A real consumer learns of a new message a moment after its publisher does."""
        async with asyncio.timeout(10):
            while True:
                info = await streams.ask(f"CONSUMER.INFO.{name}.ours", dict)
                if info["num_pending"] + info["num_ack_pending"] == unfinished:
                    return info["num_pending"], info["num_ack_pending"]

    unfinished = 0
    for _ in range(200):
        step = rng.choice(("publish", "publish", "pull", "verdict", "verdict"))
        if step == "publish":
            owner = rng.choice(("ours", "ours", "theirs"))
            await streams.publish(f"{namespace}.work.{owner}.item", b"")
            unfinished += owner == "ours"
        elif step == "pull":
            before = len(held)
            assert await puller.pull(rng.choice((1, 3)), wait_s=0.05, fill=rng.random() < 0.5)
            answers.append([Delivery.of(message) for message in held[before:]])
        elif held:
            verdict = rng.choice((b"+ACK", b"+ACK", b"+WPI", b"-NAK", b'-NAK {"delay":600000000000}'))
            await bus.request((held[0] if verdict == b"+WPI" else held.pop(0)).reply, verdict)
            unfinished -= verdict == b"+ACK"
            if verdict == b"-NAK":  # It comes back ahead of any message that is new.
                assert await puller.pull(1, wait_s=5)
                answers.append(Delivery.of(held[-1]))
        answers.append(await counts())
    await puller.close()
    await bus.close()
    return answers


def simulated_answers(calls, namespace):
    loop = VirtualLoop()
    network = Network(loop, Faults(random.Random(0)), "single", 2**20)
    try:
        return loop.run_until_complete(calls(Connection(network, Process(loop, "test")), namespace))
    finally:
        loop.end([])


@pytest.mark.parametrize("calls", [answers_to_random_calls, deliveries_of_a_work_queue])
async def test_the_simulated_server_answers_as_a_real_one_does(calls, nats_url, namespace):
    nc = await open_connection(nats_url, name="test")
    try:
        real = await calls(nc, namespace)
    finally:
        await nc.close()
    assert await asyncio.to_thread(simulated_answers, calls, namespace) == real
