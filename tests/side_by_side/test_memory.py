"""The release would take a memory for a conversation, and would not send the model what it was shown of one."""

from base64 import b64encode

import pytest

from tests.side_by_side.agents import agent
from tests.support.stack import Refused
from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow


async def test_the_release_refuses_a_memory_and_a_session_that_was_shown_one_and_harms_neither(site):
    services = await site.checkout(*SERVICES, agents=[agent(memory=lambda ctx: "anna")])
    memory = (await site.api.request("open_memory", {"name": "anna"}))["sessionId"]
    empty = (await site.api.request("open_memory", {"name": "bob"}))["sessionId"]
    await site.api.call(memory, "write_file", path="/MEMORY.md", data=b64encode(b"Wants euros.").decode())
    session = await site.session("Hello.")
    await services.aclose()

    old = await site.release(*SERVICES)
    for session_id in (memory, empty, session):
        for command, body in [("prompt", {"message": "Hi."}), ("delete", {})]:
            with pytest.raises(Refused, match="format 3"):
                await site.api.call(session_id, command, **body)
    assert (await site.api.request("create", {"key": "anna"}))["created"]
    await old.aclose()

    await site.checkout(*SERVICES, agents=[agent()])
    assert await site.api.request("open_memory", {"name": "anna"}) == {"sessionId": memory, "created": False}
    assert "memory_shown" in [event["type"] for event in await site.api.events(session)]
    await site.check(session, format=3)
