"""What one server's answer does to a session's later requests."""

import json

from tests.providers.helpers import ANTHROPIC, CHAT
from tests.support.desk import desk
from turnstream import Agent

__all__ = ["desk"]


async def test_an_image_that_a_server_fails_on_is_not_retried(desk, server):
    server.script({"error": {"status": 500, "body": {"error": {"message": "image input is not supported"}}}})
    session = await desk.start(model=server.config(CHAT))

    assert (await session.run(images=[{"type": "image", "data": "aGk=", "mimeType": "image/png"}]))["errorMessage"]
    assert len(server.requests) == 1
    assert (await session.logged("turn_end"))["message"]["errorKind"] == "rejected"


async def test_signed_thinking_does_not_go_to_a_model_of_the_same_id_at_another_address(desk, server):
    server.script({"thinking": "Hm.", "text": "Yes."})
    elsewhere = server.config(ANTHROPIC, base_url=f"{server.url}/elsewhere")
    await desk.serve(Agent(name="default", model=server.config(ANTHROPIC)), models={"elsewhere": elsewhere})
    session = await desk.session()
    await session.run()
    await session.run()
    await session.run(model="elsewhere")

    assert ["signature" in json.dumps(sent) for sent in server.requests] == [False, True, False]
