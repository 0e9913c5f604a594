"""A tenant's slots, when the process that has them is killed."""

import socket

import pytest

from tests.support.desk import desk
from tests.support.stack import ServiceProcess
from tests.turns.test_fair_turns import Gate, prompt
from turnstream import Agent, Tenants

__all__ = ["desk"]

CONFIG = """
[models.never]
api = "openai-chat"
base_url = "http://127.0.0.1:{port}/v1"
id = "never"

[agents.default]
model = "never"

[tenants]
max_runs = 2

[workers]
max_runs = 2  # Once it is full, another tenant's run can only go to the other worker.
"""


@pytest.mark.slow
async def test_the_slots_of_a_killed_worker_go_to_another(desk, nats_url, tmp_path):
    gate = Gate()
    await desk.serve(Agent(name="default"), only=["api", "fanout"])
    with socket.create_server(("127.0.0.1", 0)) as silent_model:
        (config := tmp_path / "turnstream.toml").write_text(CONFIG.format(port=silent_model.getsockname()[1]))
        with ServiceProcess(nats_url, desk.namespace, config, "--only", "turns"):
            await desk.ready()
            sessions = await prompt(desk, "a", 5)
            for session in sessions[:2]:
                await session.logged("agent_start")
            await desk.serve(gate.agent, only=["turns"], tenants=Tenants(max_runs=2))
            await prompt(desk, "b")
            await gate.has(1)
            assert gate.started == ["b0"]

    await gate.has(3)
    assert sorted(gate.at_work) == ["a0", "a1", "b0"]
    gate.open()
    for session in sessions:
        assert (await session.logged("agent_settled"))["outcome"] == "completed"
    assert gate.most == 3
