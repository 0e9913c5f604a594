"""Typed output, files, logged instructions, imported history and recorded requests, beside the release."""

import pytest

from tests.side_by_side.agents import default_agent
from turnstream import Agent, File
from turnstream.runtime import SERVICES
from turnstream.testing import Call, ScriptedModel

pytestmark = pytest.mark.slow

NEWER = {
    "output": ("prompt", {"message": "Go.", "outputSchema": {"type": "object"}, "agent": "typed", "wait": True}),
    "files": ("prompt", {"message": "Go.", "files": [File.of("a.txt", "Text.").raw], "wait": True}),
    "run instructions": ("prompt", {"message": "Go.", "instructions": "Be brief.", "wait": True}),
    "set_instructions": ("set_instructions", {"instructions": "Be brief."}),
    "set_metadata": ("set_metadata", {"metadata": {"tier": "gold"}}),
    "set_agent": ("set_agent", {"agent": "typed"}),
}


async def test_what_an_older_worker_would_overlook_raises_the_format(site):
    typed = Agent(name="typed", model=ScriptedModel("Not data.", Call("final_result", ok=True), then="Done."))
    await site.checkout(*SERVICES, agents=[default_agent(), typed])
    for command, body in NEWER.values():
        session = await site.session()
        await site.api.call(session, command, **body)
        await site.run(session, "Hello.")
        await site.check(session, formats={1, 2})

    for fields in ({"instructions": "Be brief."}, {"messages": [{"role": "user", "content": "Hi."}]}):
        await site.check(await site.session("Hello.", **fields), formats={1, 2})


async def test_a_session_with_recordings_and_functions_is_served_by_both_versions(site):
    changes = {
        "record_requests": True,
        "version": "2",
        "instructions": lambda ctx: ctx.deps,
        "deps": lambda ctx: "Own.",
    }
    agents = [default_agent().model_copy(update=changes)]
    await site.checkout("api", "fanout")
    new_worker = await site.checkout("turns", agents=agents)
    session = await site.session("The first prompt.")
    await new_worker.aclose()
    old_worker = await site.release("turns")
    assert await site.run(session, "The second prompt.") == "release answers"
    await old_worker.aclose()
    await site.checkout("turns", agents=agents)
    await site.run(session, "The third prompt.")

    answers = (await site.api.call(session, "get_messages"))["messages"][1::2]
    assert [answer.get("agentVersion") for answer in answers] == ["2", None, "2"]
    body = (await site.api.call(session, "get_request", seq=answers[-1]["seq"]))["body"]
    assert "Own." in body and "release answers" in body
    await site.check(session)
