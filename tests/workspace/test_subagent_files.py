import re

import pytest

from tests.support.stack import replica
from tests.workspace.conftest import contents
from turnstream import Agent, Hooks
from turnstream.api.upkeep import attendant
from turnstream.protocol.errors import CommandError
from turnstream.store.lifecycle import create
from turnstream.testing import Call, ScriptedModel

WRITES = [Call("write_file", path="/outputs/sum.md", text="42"), Call("write_file", path="/scratch", text="x")]


def dump() -> str:
    return "z" * 30_000


async def with_clerk(office, *answers, workspace=True, **settings):
    model = ScriptedModel(*answers, then="Summed.")
    clerk = Agent(name="clerk", model=model, workspace=workspace)
    await office._stack.enter_async_context(replica(office.url, office.namespace, clerk, clock=office.clock))
    session = await office.open(dump, subagents=["clerk"], **settings)
    await session.files.write("/uploads/a.csv", "1,2")
    await session.files.write("/private", "mine")
    return session, model


@pytest.mark.parametrize("hooks", [(), Hooks(post_tool_use=lambda ctx, call, reply: None)])
async def test_a_child_gets_copies_and_its_outputs_come_back_with_its_answer(office, hooks):
    session, model = await with_clerk(office, WRITES, hooks=hooks)
    [preview] = await office.results(session, Call("dump"))
    dumped = re.search(r"/results/\S+", preview.text)[0]

    _, result = await office.results(
        session,
        Call("write_file", path="/plan.md", text="Add."),
        Call("clerk", task="Sum.", files=["/uploads", "plan.md", dumped]),
    )

    [written] = [event for event in await office.events(session, "file_written") if "/agents/" in event["path"]]
    child = await office.client.open_session(written["path"].split("/")[2])
    assert await contents(child.files) == {
        "/uploads/a.csv": b"1,2",
        "/plan.md": b"Add.",
        f"/uploads{dumped}": dump().encode(),
        "/outputs/sum.md": b"42",
        "/scratch": b"x",
    }
    assert "/uploads/a.csv (3 bytes)" in model.requests[0].messages[0].text
    assert result.text == f"Summed.\n[Its files are now yours:\n/agents/{child.id}/sum.md (2 bytes)]"
    assert (await session.files.read(written["path"]), written["toolCallId"]) == (b"42", result.tool_call_id)


async def test_the_outputs_of_a_child_in_the_background_come_with_its_report(office):
    session, _ = await with_clerk(office, WRITES)
    office.model.add(Call("clerk", task="Sum.", background=True))
    await session.run("Go.")

    async for event in session.watch():
        if event.type == "input_accepted" and event.message.metadata:
            break

    assert await session.files.read(re.search(r"/agents/\S+", event.message.text)[0], seq=event.seq) == b"42"


async def test_a_long_report_from_the_background_is_previewed_like_any_result(office):
    session, _ = await with_clerk(office, "a " * 8_000 + "needle" + " b" * 8_000)
    office.model.add(Call("clerk", task="Sum.", background=True))
    await session.run("Go.")
    async for event in session.watch():
        if event.type == "input_accepted" and event.message.metadata:
            break
    async for later in session.watch(event.seq):
        if later.type == "agent_settled":
            break

    preview = office.model.requests[-1].messages[-1].text
    [found] = await office.results(
        session, Call("search_files", text="needle", path=re.search(r"/results/\S+", preview)[0])
    )

    assert ("needle" in preview, "a needle b" in found.text) == (False, True)


@pytest.mark.parametrize(("workspace", "words"), [(True, "There is no file /missing"), (False, "cannot take `files`")])
async def test_files_that_cannot_be_given_start_no_child(office, workspace, words):
    session, model = await with_clerk(office, workspace=workspace)

    [result] = await office.results(session, Call("clerk", task="Sum.", files=["/missing"]))

    assert (result.is_error, words in result.text, model.requests) == (True, True, [])


@pytest.mark.slow
async def test_a_failure_between_each_copy_and_its_commit_loses_nothing(office, monkeypatch):
    session, _ = await with_clerk(office, WRITES)
    failures, begin, hear = ["begin", "hear"], create.begin, attendant.children.hear

    def fail_once(where):
        if where in failures:
            failures.remove(where)
            raise CommandError("unavailable", "NATS is away.")

    def hearing(step, **given):
        if given["returned"].changes.files:
            fail_once("hear")
        hear(step, **given)

    monkeypatch.setattr(create, "begin", lambda *args: fail_once("begin") or begin(*args))
    monkeypatch.setattr(attendant.children, "hear", hearing)

    [result] = await office.results(session, Call("clerk", task="Sum.", files=["/uploads/a.csv"]))

    [returned] = await session.files.list("/agents/")
    assert (failures, result.is_error, await session.files.read(returned.path)) == ([], False, b"42")
    child = await office.client.open_session(returned.path.split("/")[2])
    assert await child.files.read("/uploads/a.csv") == b"1,2"
