"""The fixed scenarios, in each of which every write is tried as a fault. `agent.py` says how a message gives orders."""

import asyncio
from base64 import b64encode
from itertools import count
from typing import NamedTuple

from tests.simulation.agent import DEFAULT, DURABLE, FILING, HELPERS, HOOKED, REMEMBERING
from tests.simulation.redaction import SECRET


class Story(NamedTuple):
    tell: object
    agents: list


async def life(caller):
    """One session's whole life, and a fork's."""
    session_id = await _create(caller, key="red", agent="hooked")
    await caller.write(session_id, "steer", message="label-steer")
    await caller.write(session_id, "prompt", message="label-first", wait=True)
    await caller.write(session_id, "prompt", message="label-second: nest ask")
    await _answer_until_idle(caller, session_id)
    await caller.write(session_id, "compact", wait=True)
    fork_id = await _fork(caller, session_id)
    await caller.write(fork_id, "prompt", message="label-third: slow")
    await caller.write(fork_id, "abort", wait=True)
    await caller.write(fork_id, "rewind", seq=1, summarize=True, wait=True)
    await caller.write(session_id, "delete")
    await caller.write(fork_id, "close", wait=True)


async def waits(caller):
    """A retry. Then a result and an answer that come, and one that does not. Timers fire meanwhile, and afterwards."""
    session_id = await _create(caller, agent="hooked")
    await caller.write(session_id, "prompt", message="label-first: fail", wait=True)
    await caller.write(session_id, "retry", wait=True)
    await caller.write(session_id, "prompt", message="label-second: job job_briefly ask_user remind")
    await _answer_until_idle(caller, session_id)
    await caller.write(session_id, "schedule", timerId="soon", message="timer-soon", afterS=4)
    await caller.write(session_id, "schedule", timerId="late", message="timer-late", afterS=1_800)


async def children(caller):
    """A child whose question is answered in its parent, and one in the background that outlasts the parent's run."""
    session_id = await _create(caller)
    await caller.write(session_id, "prompt", message="label-first: helper+ask_user background+job_briefly")
    await _answer_until_idle(caller, session_id)


async def endings(caller):
    """A child is deleted under its parent, an abort reaches a grandchild, and a parent is deleted over its child."""
    session_id = await _create(caller)
    await caller.write(session_id, "prompt", message="label-first: helper+job helper+junior+job")
    while len(open_waits := (await caller.read(session_id, "get_state"))["waits"]) < 2:
        await asyncio.sleep(1)
    await asyncio.sleep(2)
    while not await caller.write(open_waits[0]["childId"], "delete"):  # It may not have been made yet.
        await asyncio.sleep(2)
    await caller.write(session_id, "abort", wait=True)
    await asyncio.sleep(1)
    other_id = await _create(caller, name="other")
    await caller.write(other_id, "prompt", message="label-second: helper+job")
    while not (await caller.read(other_id, "get_state"))["waits"]:
        await asyncio.sleep(0.05)
    await caller.write(other_id, "delete")


async def tenants(caller):
    """One tenant's burst takes all it may, and another's prompt comes late. A fork and a delete change no spend."""
    burst, late = [await _create(caller, f"a{n}", tenant="a") for n in range(9)], await _create(caller, "b", tenant="b")
    for number, session_id in enumerate(burst):
        await caller.write(session_id, "prompt", message=f"label-burst{number}: slow")
    await caller.write(late, "prompt", message="label-late: helper+look", wait=True)
    fork_id = await _fork(caller, late)
    await caller.write(fork_id, "compact", wait=True)
    await caller.write(late, "delete")


async def files(caller):
    """Files are written by a caller and by calls, one of which fails. One fork is rewound, and one deleted."""
    session_id = await _create(caller, agent="filing")
    await caller.write(session_id, "write_file", path="/given", data="Z2l2ZW4=")
    await caller.write(session_id, "prompt", message="label-first: save save_and_fail save", wait=True)
    await caller.write(session_id, "delete_file", path="/given")
    await caller.write(await _fork(caller, session_id), "rewind", seq=2)
    await caller.write(await _fork(caller, session_id), "delete")


async def memory(caller):
    """Two sessions make a memory at once, and write one file. It is then shown, erased, and begun afresh."""
    both = [await _create(caller, name, agent="remembering", metadata={"user": "anna"}) for name in ("one", "two")]
    await asyncio.gather(
        *(caller.write(one, "prompt", message=f"label-first{n}: remember", wait=True) for n, one in enumerate(both))
    )
    memory_id = (await caller.write("", "open_memory", name="anna"))["sessionId"]
    await caller.write(memory_id, "write_file", path="/MEMORY.md", data="ZXVyb3M=")
    await caller.write(both[0], "prompt", message="label-second", wait=True)
    await caller.write(memory_id, "delete")
    await caller.write(both[0], "prompt", message="label-third: remember", wait=True)


async def redaction(caller):
    """A text is in metadata, a file, a prompt, a child and a fork. It is redacted as a fork and a prompt race that."""
    session_id = await _create(caller, agent="filing", metadata={"card": SECRET})
    await caller.write(session_id, "write_file", path="/card", data=b64encode(SECRET.encode()).decode())
    await caller.write(session_id, "prompt", message=f"label-first{SECRET}: save", wait=True)
    parent_id = await _create(caller, "parent")
    await caller.write(parent_id, "set_metadata", metadata={"card": SECRET})
    await caller.write(parent_id, "prompt", message="label-second: helper+slow")
    point = (await caller.current_state(session_id))["seq"]
    racing = asyncio.gather(
        caller.write(session_id, "fork", seq=point), caller.write(session_id, "prompt", message="label-third: save")
    )
    await asyncio.sleep(0.01)
    for each in (session_id, parent_id):
        assert await caller.write(each, "redact", text=SECRET, replacement="gone", wait=True)
    assert not caller.logs_that_hold(SECRET), "The text is still in a log, though its redaction was acknowledged."
    await racing
    await caller.write(session_id, "fork", seq=point)


async def durable(caller):
    """A durable tool's parallel calls, which wait for an approval and a job. Then another is aborted as it waits."""
    session_id, tries = await _create(caller, agent="durable"), count()
    await caller.write(session_id, "prompt", message="label-first: errand")
    await _answer_until_idle(caller, session_id)
    while not await caller.write(session_id, "prompt", message=f"label-second{next(tries)}: errand"):
        await asyncio.sleep(2)  # A deposed leader may show it still at work.
    while not (await caller.current_state(session_id))["pendingApprovals"]:
        await asyncio.sleep(2)
    await caller.write(session_id, "abort", wait=True)


_AGENTS = {
    life: [HOOKED, *HELPERS],
    waits: [HOOKED, *HELPERS],
    children: [DEFAULT, *HELPERS],
    endings: [DEFAULT, *HELPERS],
    tenants: [DEFAULT, *HELPERS],
    files: [FILING],
    memory: [REMEMBERING],
    redaction: [FILING, DEFAULT, *HELPERS],
    durable: [DURABLE],
}
"""A story has only the agents that it needs, since the workers of an idle one still poll, and that slows every run."""
STORIES = {story.__name__: Story(story, agents) for story, agents in _AGENTS.items()}


async def _create(caller, name="story", **fields):
    return (await caller.write("", "create", name=name, **fields))["sessionId"]


async def _fork(caller, session_id):
    while not (forked := await caller.write(session_id, "fork")):  # A deposed leader may show it still at work.
        await asyncio.sleep(2)
    return forked["sessionId"]


async def _answer_until_idle(caller, session_id):
    while (await caller.current_state(session_id))["status"] != "idle":
        await asyncio.sleep(4)  # Long enough to be archived while it waits.
        await caller.answer_pending(session_id)
