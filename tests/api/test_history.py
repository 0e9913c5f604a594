"""`create.messages`, with what the vendors' own SDKs give and dump."""

import base64

import pytest

from tests.support.desk import Session, refusal, seen
from tests.support.model_server import APIS, ModelServer
from turnstream import Agent, Client, File

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
PDF = File.of("a.pdf", b"%PDF-1.7").data
REPLIES = (
    {"thinking": "Hm.", "tool_calls": [{"id": "call|1", "name": "lookup", "args": {"order": 7}}]},
    {"text": "It has shipped."},
)


async def lookup(order: int) -> str:
    """Find an order."""
    return "shipped"


async def from_openai(server):
    openai = pytest.importorskip("openai", reason="The OpenAI SDK is not installed.")
    content = [
        {"type": "text", "text": "Where is it?"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}", "detail": "low"}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{PDF}"}},
    ]
    async with openai.AsyncOpenAI(base_url=server.config("openai-chat").base_url, api_key="none") as sdk:

        async def ask():
            async with sdk.chat.completions.stream(model="m", messages=[{"role": "user", "content": "Hi."}]) as stream:
                return (await stream.get_final_completion()).choices[0].message

        result = {"role": "tool", "tool_call_id": "call|1", "content": "shipped"}
        return [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": content},
            await ask(),
            result,
            await ask(),
        ]


async def from_anthropic(server):
    anthropic = pytest.importorskip("anthropic", reason="The Anthropic SDK is not installed.")
    content = [
        {"type": "text", "text": "Where is it?", "cache_control": {"type": "ephemeral"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}},
        {
            "type": "document",
            "title": "a.pdf",
            "source": {"type": "base64", "media_type": "application/pdf", "data": PDF},
        },
    ]
    async with anthropic.AsyncAnthropic(base_url=server.config("anthropic-messages").base_url, api_key="none") as sdk:

        async def ask():
            async with sdk.messages.stream(
                model="m", max_tokens=99, messages=[{"role": "user", "content": "Hi."}]
            ) as stream:
                return await stream.get_final_message()

        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call|1", "content": "shipped"}]}
        call = {"role": "assistant", "content": (await ask()).content}
        return [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": content},
            call,
            result,
            await ask(),
        ]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "made_by"), [("openai", from_openai), ("anthropic", from_anthropic)])
async def test_what_an_sdk_gave_goes_on_in_every_dialect(desk, kind, made_by):
    async with ModelServer() as server:
        server.script(*REPLIES)
        history = await made_by(server)
        await desk.serve(*(Agent(name=api, model=server.config(api), tools=[lookup]) for api in APIS))
        for api in APIS:
            made = await Client(desk.nc, desk.namespace).create_session(api, messages=history, messages_format=kind)
            said, call, result, answer = await made.messages()
            assert (said.text, said.content[1].data, said.files[0].data) == ("Where is it?", PIXEL, PDF)
            assert (call.tool_calls[0].arguments, result.tool_name, answer.text) == (
                {"order": 7},
                "lookup",
                "It has shipped.",
            )
            assert await Session(desk, made.id).events("input_finished") == []

            await made.run("Thanks.")
            assert all(text in str(server.requests[-1]) for text in ("Be brief.", PIXEL, PDF, "It has shipped."))
            assert "Hm." not in str(server.requests[-1])
    assert server.rejected == []


@pytest.mark.slow
@pytest.mark.parametrize("dumped", [False, True])
async def test_pydantic_ais_messages_are_taken_as_objects_or_as_it_dumps_them(desk, dumped):
    ai = pytest.importorskip("pydantic_ai.messages", reason="Pydantic AI is not installed.")
    image = ai.BinaryContent(base64.b64decode(PIXEL), media_type="image/png")
    history = [
        ai.ModelRequest([ai.SystemPromptPart("Be brief."), ai.UserPromptPart(["Where?", image, ai.CachePoint()])]),
        ai.ModelResponse([ai.ThinkingPart("Hm."), ai.ToolCallPart("a", '{"n":7}', "1"), ai.ToolCallPart("b", {}, "2")]),
        ai.ModelRequest([ai.ToolReturnPart("a", [7], "1"), ai.ToolReturnPart("b", "No.", "2", outcome="failed")]),
        ai.ModelResponse([ai.TextPart("Sent.")]),
    ]
    await desk.start()
    messages = ai.ModelMessagesTypeAdapter.dump_python(history, mode="json") if dumped else history
    made = await Client(desk.nc, desk.namespace).create_session(messages=messages)

    said, calls, found, failed, answer = await made.messages()
    assert (said.text, said.content[1].data, calls.tool_calls[0].arguments) == ("Where?", PIXEL, {"n": 7})
    assert (found.text, found.is_error, failed.is_error, answer.text) == ("[7]", False, True, "Sent.")
    assert (await made.get_state()).instructions == "Be brief."


def calling(arguments):
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": arguments}}],
    }


async def test_an_untidy_history_is_taken_and_made_valid(desk):
    await desk.start()
    messages = [
        {"role": "assistant", "content": None, "refusal": "No.", "tool_calls": None, "audio": None},
        {"role": "user", "name": "ann", "content": "Please."},
        {"role": "assistant", "content": "", "function_call": {"name": "old", "arguments": ""}},
        {"role": "function", "name": "old", "content": None},
        {"role": "system", "content": [{"type": "text", "text": "Later."}]},
        calling('{"cut'),
    ]
    session = await desk.session(messages=messages, instructions="First.")
    await session.run()

    [request] = desk.model.requests
    assert seen(request) == ["Continue.", "No.", "[ann]: Please.", "", "(Empty.)", "", "(No result.)", "Go."]
    assert request.system == "First.\n\nLater."


async def test_a_history_above_one_message_is_uploaded_and_a_key_imports_it_once(desk):
    await desk.start()
    client = Client(desk.nc, desk.namespace)
    url = f"data:image/png;base64,{base64.b64encode(bytes(900_000)).decode()}"
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    first, again = [await client.create_session(key="k", messages=messages) for _ in range(2)]

    assert (first.created, again.created, len(await again.messages())) == (True, False, 1)


async def test_a_historys_files_are_read_as_an_inputs_are(desk):
    await desk.start()
    url = f"data:application/vnd.ms-excel;base64,{base64.b64encode('café'.encode('utf-16')).decode()}"
    session = await desk.session(messages=[{"role": "user", "parts": [{"type": "file", "url": url}]}])
    await session.run()

    assert "café" in seen(desk.model.requests[0])[0]


async def test_what_cannot_be_taken_is_refused_with_its_index(desk):
    await desk.start()

    def said(block):
        return {"role": "user", "content": [block]}

    for kind, message, cause in [
        ("openai", "Hello.", "must be an object"),
        ("openai", {"role": "robot"}, "'robot'"),
        ("openai", {"role": "user", "content": 7}, "`content`"),
        ("openai", {"role": "tool", "tool_call_id": "x", "content": "?"}, "no open call"),
        (
            "openai",
            said({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}),
            "Nothing is fetched",
        ),
        ("openai", said({"type": "file", "file": {"file_id": "f"}}), "Nothing is fetched"),
        ("openai", said({"type": "input_audio"}), "'input_audio'"),
        ("openai", said({"type": "tool_result"}), "`tool_call_id`"),
        ("openai", {"role": "assistant", "tool_calls": [{"id": "c", "custom": {}}]}, "`name`"),
        ("anthropic", said({"type": "tool_use", "id": "c", "name": "f", "input": {}}), "no place there"),
        (
            "anthropic",
            said({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "?"}}),
            "base64",
        ),
    ]:
        messages = [{"role": "user", "content": "Hi."}, message]
        error = await refusal(desk.create(messages=messages, messagesFormat=kind, requestId="same"))
        assert error.startswith("invalid_request: `messages[1]`") and cause in error
    assert len((await desk.request("list", {}))["sessions"]) == 1
