"""What does not fit in one NATS message."""

import base64
import os

from tests.support.desk import refusal, text_of
from tests.support.waiting import until
from turnstream import Capability, ImageContent, command
from turnstream.protocol import limits
from turnstream.testing import Call, ScriptedModel


def image(size_bytes):
    return {"type": "image", "mimeType": "image/png", "data": base64.b64encode(os.urandom(size_bytes)).decode()}


async def stub_everywhere(desk, session, kind, live, feed):
    """The first stub of this type, which the log, the live subjects and the feed all carry."""
    events = await session.events()
    await until(lambda: len(feed) == len(events), what="the feed")
    assert [event for event in live if "seq" in event] == feed == events
    stub = next(event for event in events if event["type"] == kind and "ref" in event)
    assert stub.keys() == {"type", "sessionId", "seq", "time", "ref", "size"}
    return await session.whole(stub)


async def test_a_5_mb_image_goes_in_and_comes_out_by_reference(desk):
    live, feed = await desk.listen("live.>"), await desk.listen("events.>")
    session, sent = await desk.start(), image(5_000_000)
    ref = await session.upload({"message": "Look.", "images": [sent]})

    assert (await session.prompt(ref=ref, wait=True))["outcome"] == "completed"
    assert desk.model.requests[0].messages[0].content[1] == ImageContent(data=sent["data"], mime_type="image/png")
    assert (await stub_everywhere(desk, session, "message_end", live, feed))["message"]["content"][1] == sent
    assert (await session.whole(await session.get_messages()))["messages"][0]["content"][1] == sent
    assert (await session.run())["outcome"] == "completed"


async def test_a_5_mb_result_is_logged_whole_and_the_model_sees_its_ends(desk):
    result = "é" * 2_500_000
    live, feed = await desk.listen("live.>"), await desk.listen("events.>")

    def dump() -> str:
        return result

    session = await desk.start(Call("dump"), tools=[dump])

    assert (await session.run())["outcome"] == "completed"
    assert text_of((await stub_everywhere(desk, session, "tool_execution_end", live, feed))["result"]) == result
    assert "characters left out" in desk.model.requests[1].messages[-1].text


async def test_an_agent_end_and_a_final_answer_over_a_megabyte_come_by_reference(desk):
    answer = "word " * 300_000
    live, feed = await desk.listen("live.>"), await desk.listen("events.>")
    session = await desk.start(model=ScriptedModel(answer, context_window=10**7))

    assert (await session.whole(await session.run("Go.")))["text"] == answer
    ended = await stub_everywhere(desk, session, "agent_end", live, feed)
    assert list(map(text_of, ended["messages"])) == ["Go.", answer]


async def test_past_the_limits_a_request_is_too_large_and_the_next_one_works(desk):
    session = await desk.start()

    for body in (
        {"message": "Look.", "images": [image(limits.MAX_IMAGE_BYTES + 1)]},
        {"message": "x" * (limits.MAX_TEXT_CHARS + 1)},
    ):
        assert (await refusal(session.prompt(ref=await session.upload(body)))).startswith("too_large")
    assert await session.head() == 1
    assert (await session.run())["outcome"] == "completed"


async def test_a_slash_commands_large_output_comes_by_reference(desk):
    session = await desk.start(capabilities=[Capability(commands=[command(lambda args: "x" * int(args), name="fill")])])

    assert await session.whole(await session.execute_command(name="fill", args="2000000")) == {
        "output": "x" * 2_000_000
    }
    too_much = str(limits.MAX_RESULT_BYTES)
    assert (await refusal(session.execute_command(name="fill", args=too_much))).endswith("than 16,000,000 bytes.")
