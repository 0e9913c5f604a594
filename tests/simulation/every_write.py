"""Each fault at each write of a story.

Up to its fault, a run is the same as one with none. So the story is told once, and the process forks at each write.
"""

import asyncio
import os
import pickle
from collections import Counter, deque

from tests.simulation.world import Crash, Outcome, World, faults_at, played


def every_write(seed, story, faults, jobs, report):
    """Calls `report` with each `Crash` and its `Outcome`. The last is the run with no fault."""
    world, branches, to_parent = World(seed, Crash(0, "freeze", story), None), deque(), None

    def branch(write):
        nonlocal to_parent
        for how in faults_at(write, world.stream_writes, faults):
            reading, writing = os.pipe()
            if not (pid := os.fork()):
                asyncio._set_running_loop(world.loop)  # asyncio forgets it at a fork.
                world.crash, world.before_write, to_parent = Crash(write, how, story), None, writing
                return
            os.close(writing)
            branches.append((Crash(write, how, story), pid, reading))
            if len(branches) == jobs:
                report(*_await_branch(*branches.popleft()))

    world.before_write = branch
    with played(world) as outcome:
        if to_parent:
            with open(to_parent, "wb") as pipe:
                pickle.dump(outcome, pipe)
            os._exit(0)
    for one in branches:
        report(*_await_branch(*one))
    report(Crash(0, "freeze", story), outcome)


def _await_branch(crash, pid, reading):
    with open(reading, "rb") as pipe:
        sent = pipe.read()
    if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        return crash, Outcome([f"Its process ended with status {status}."], Counter(), 0, [])
    return crash, pickle.loads(sent)
