"""The agent's version on each answer, and the exact request that led to it."""

import json
import random
from hashlib import sha256

import pytest

from tests.support.desk import refusal
from tests.support.model_server import APIS, ModelServer
from tests.support.waiting import until
from turnstream import Agent, Compaction, File, HttpProvider, Model, Storage
from turnstream.testing import ModelError, ScriptedModel


async def lookup(query: str) -> str:
    """Find something."""
    return f"Found {query[::-1]}"


async def answers(session):
    return [one for one in (await session.get_messages())["messages"] if one["role"] == "assistant"]


async def recorded(session):
    bodies = []
    for answer in await answers(session):
        bodies.append((await session.get_request(seq=answer["seq"]))["body"].encode())
        assert sha256(bodies[-1]).hexdigest() == answer["requestHash"]
    return bodies


class Tap(HttpProvider):
    """Keeps the bytes that go to the server."""

    def __init__(self, model):
        self.sent = []
        super().__init__(model)

    async def _send(self, request, body, draft):
        self.sent += [body] if request.tools else []
        await super()._send(request, body, draft)


@pytest.mark.parametrize("api", APIS)
async def test_the_exact_bytes_outlast_a_deploy_a_compaction_a_fork_and_archiving(desk, api):
    async with (
        ModelServer() as server,
        Tap(Model(**server.config(api).model_dump() | {"api_key": "sk-secret-1"})) as tap,
    ):
        settings = {"name": "default", "model": tap, "tools": [lookup], "record_requests": True}
        settings["compaction"] = Compaction(keep_recent_tokens=1)
        call = {"id": "call_00001", "name": "lookup", "args": {"query": 'a "quoted" \\ thing'}}
        server.script({"thinking": "Let me look it up.", "tool_calls": [call]})
        async with desk.replica(Agent(instructions="The first. Zoë\n\x00", **settings)):
            session = await desk.session()
            files = [File.of("a.pdf", b"%PDF-" + bytes(99)).raw, File.of("b.txt", "line\r\n" * 20).raw]
            await session.run("Hello there, ☃ " * 9, actor="ann", files=files)
        await desk.serve(
            Agent(instructions="The second.", version="2.0", **settings), storage=Storage(archive_after_s=0)
        )
        await session.run()
        await session.compact(wait=True)
        fork = await desk.fork(session)
        await fork.run(instructions="For one run.")

    async def archived():
        return all(one["archived"] for one in (await desk.request("list", {}))["sessions"])

    await until(archived)
    assert "sk-secret" not in "".join((await fork.get_commits())["commits"])
    await session.delete()
    assert await recorded(fork) == tap.sent and len(tap.sent) == 4
    first, _, *later = [answer["agentVersion"] for answer in await answers(fork)]
    assert (len(first), later) == (12, ["2.0"] * 2)
    assert "not_found" in await refusal(session.get_request(seq=7))


@pytest.mark.parametrize("api", APIS)
async def test_no_text_of_a_message_and_no_unchanged_instruction_is_stored_twice(desk, api):
    noise = random.Random(1)
    rules, *texts = (noise.randbytes(100).hex() for _ in range(10))
    async with ModelServer() as server:
        session = await desk.start(
            model=server.config(api),
            tools=[lookup],
            instructions=lambda ctx: f"The time is {noise.random()}. {rules}",
            record_requests=True,
        )
        for said, query, answer in zip(texts[::3], texts[1::3], texts[2::3], strict=True):
            server.script({"tool_calls": [{"id": "c", "name": "lookup", "args": {"query": query}}]}, {"text": answer})
            await session.run(said, actor="ann")

    commits = map(json.loads, (await session.get_commits())["commits"])
    notes = json.dumps([record for commit in commits for record in commit["records"] if record["type"] == "_request"])
    assert notes.count(rules) == 1 and not any(text in notes or text[::-1] in notes for text in texts)
    assert list(map(json.loads, await recorded(session))) == server.requests


async def test_the_request_is_that_of_the_model_that_answered_or_failed(desk):
    down = ScriptedModel(id="down", then=ModelError("final", "No credit."))
    session = await desk.start(model=down, fallback=[ScriptedModel("Up.", id="up")], record_requests=True)
    assert [(await session.run())["outcome"] for _ in range(2)] == ["completed", "failed"]

    asked = [json.loads(body)["model"] for body in await recorded(session)]
    assert asked == [answer["model"] for answer in await answers(session)] and asked[0] == "up"


async def test_nothing_is_recorded_unless_the_agent_asks(desk):
    session = await desk.start(instructions="Private.")
    await session.run()
    [answer] = await answers(session)

    assert "requestHash" not in answer and "Private" not in "".join((await session.get_commits())["commits"])
    assert "record_requests" in await refusal(session.get_request(seq=answer["seq"]))
    assert "ends no answer" in await refusal(session.get_request(seq=answer["seq"] + 1))
    assert "past the head" in await refusal(session.get_request(seq=999))
