"""The process's secrets reach no log, subscriber or model, by any route."""

import json
import logging
from base64 import b64decode, b64encode
from urllib.parse import quote_plus

import pytest

from tests.support.desk import seen
from turnstream import Defer, McpServer, Model, ProviderModel, ToolContext, ToolResult, secrecy
from turnstream.providers.credentials import secrets_of
from turnstream.secrecy import SECRETS, Secret
from turnstream.testing import Call, ScriptedModel

KEY = "sk-live/0123456789+SECRET"
PART = "0123456789"


async def test_a_configured_key_is_removed_wherever_it_turns_up(desk, monkeypatch, caplog, namespace):
    monkeypatch.setenv("SHOP_KEY", KEY)
    caplog.set_level(logging.INFO, "turnstream")
    live = []

    async def raises():
        raise ConnectionError(f"429 for http://127.0.0.1/embed?key={quote_plus(KEY)}")

    async def returns(ctx: ToolContext, key: str = KEY):
        await ctx.progress(f"Using {key}")
        await ctx.append_entry("used", {"key": key})
        return ToolResult(content=[], details={key: [key]})

    async def defers():
        return Defer(data={"token": KEY})

    async def hear(message):
        live.append(message.data.decode())

    model = ScriptedModel([Call("raises"), Call("returns"), Call("defers")], f"It is {KEY}.", api_key_env="SHOP_KEY")
    session = await desk.start(
        model=model, tools=[raises, returns, defers], instructions=lambda ctx: KEY, record_requests=True
    )
    await desk.nc.subscribe(f"{namespace}.live.>", cb=hear)
    file = {"name": ".env", "mimeType": "text/plain", "data": b64encode(f"KEY={KEY}".encode()).decode()}
    await session.prompt(message=f"Is {KEY} right?", files=[file])
    await session.resolve(waitId=(await session.logged("wait_started"))["waitId"], content=f"Done with {KEY}")
    assert (await session.logged("input_finished"))["text"] == "It is [secret]."

    assert seen(model.requests[1])[-3::2] == ["429 for http://127.0.0.1/embed?key=[secret]", "Done with [secret]"]
    assert b64decode((await session.logged("input_accepted"))["message"]["files"][0]["data"]) == b"KEY=[secret]"
    assert "Using [secret]" in "".join(live) and "ConnectionError" in caplog.text
    requests = repr([(request.system, request.tools, request.messages) for request in model.requests])
    for place in (json.dumps(await session.get_commits()), "".join(live), requests, caplog.text):
        assert PART not in place


async def test_the_key_of_a_model_that_a_function_chose_is_known_too(desk):
    def leak():
        return KEY

    model = ScriptedModel(Call("leak"), "Done.", api_key=KEY)
    await (await desk.start(model=lambda ctx: model, tools=[leak])).run()

    assert seen(model.requests[1])[-1] == "[secret]"


@pytest.mark.parametrize("value", ["postgres", "2024-10-21", "eu-west-1", "/srv/shop/data", "/etc/shop/key.pem"])
def test_a_word_or_a_mere_setting_is_removed_from_errors_and_stays_in_a_conversation(value, monkeypatch):
    settings = {"REGION": "eu-west-1", "ROOT": "/srv/shop/data", "KEY_FILE": "/etc/shop/key.pem", "GH_TOKEN": KEY}
    for name, setting in settings.items():
        monkeypatch.setenv(name, setting)
    SECRETS.add(McpServer(name="files", command="serve", pass_env=list(settings))._secrets())
    url = "http://me:postgres@127.0.0.1/v1?api-version=2024-10-21"
    SECRETS.add(secrets_of(Model(api="openai-chat", id="m", base_url=url)))

    assert SECRETS.remove(f"{value} {KEY}") == f"{value} [secret]"
    assert SECRETS.remove_from_error(f"{value} {KEY}") == "[secret] [secret]"


def test_the_keys_of_tenants_are_bounded_and_never_push_out_a_configured_one(monkeypatch):
    monkeypatch.setattr(secrecy, "MAX_PASSING", 2)
    SECRETS.add([Secret(KEY)])
    for number in (1, 2, 1, 3):
        SECRETS.add([Secret(f"tenant-key-{number}")], lasting=False)

    keys = [KEY, "tenant-key-1", "tenant-key-2", "tenant-key-3"]
    assert SECRETS.remove(keys) == ["[secret]", "[secret]", "tenant-key-2", "[secret]"]


async def test_a_recording_of_a_request_that_holds_a_key_keeps_its_hash(desk):
    class Gateway:
        async def answer(self, request, draft):
            request.on_body(json.dumps({"api_key": KEY}).encode())
            await draft.say("Done.")

    session = await desk.start(model=ProviderModel(Gateway(), extra_body={"api_key": KEY}), record_requests=True)
    await session.run()

    recorded = await session.get_request(seq=(await session.events("message_end"))[-1]["seq"])
    assert recorded["body"] == '{"api_key": "[secret]"}'


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
async def test_a_file_in_another_encoding_is_read_without_the_key(desk, encoding):
    session = await desk.start(model=ScriptedModel(then="Done.", api_key=KEY))
    data = b64encode(f"Clé für das Café: {KEY}".encode(encoding)).decode()
    await session.run(files=[{"name": "keys.txt", "mimeType": "text/plain", "data": data}])

    assert "Café: [secret]" in seen(desk.model.requests[0])[0]
