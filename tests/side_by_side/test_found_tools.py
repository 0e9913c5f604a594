"""What a search has found only informs, so the release goes on with such a session."""

import pytest

from tests.side_by_side.agents import agent, echo
from turnstream import tool
from turnstream.testing import Call, ScriptedModel

pytestmark = pytest.mark.slow


async def test_found_tools_raise_no_format_and_follow_a_rewind_by_the_release(site):
    model = ScriptedModel("Hello.", Call("search_tools", query="say"), then="Done.")
    await site.release("api", "fanout")
    await site.checkout("turns", agents=[agent(model=model, tools=[tool(echo, on_demand=True)], ask_user=False)])
    session = await site.session("Hello.")
    before = (await site.api.call(session, "get_state"))["seq"]
    await site.run(session, "Search.")
    await site.api.call(session, "rewind", seq=before)
    await site.run(session, "Again.")

    assert [[spec.name for spec in request.tools] for request in model.requests[-2:]] == [
        ["search_tools", "echo"],
        ["search_tools"],
    ]
    await site.check(session, format=1)
