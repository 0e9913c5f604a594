"""Outputs and uploads of a workspace, through each protocol's own client."""

import base64
import random
import time

import httpx
import jwt
import pytest
from a2a import types as a2a

from tests.gateway.front_ends.clients import Task, a2a_message
from tests.gateway.front_ends.site import BASE, token
from tests.gateway.support import SECRET
from tests.support.stack import caller, replica
from tests.support.waiting import until
from turnstream import Agent, ToolContext, tool
from turnstream.testing import Call, Hold

NAME = "Q3 отчёт #1?.csv"
WRITE = Call("report", text="a,b")


@tool
async def report(text: str, ctx: ToolContext) -> str:
    """Write the report."""
    await ctx.files.write("/private.txt", "notes")
    await ctx.files.write(f"/outputs/{NAME}", text)
    return "Written."


@pytest.fixture
async def bus(nats_url, namespace, model):
    agent = Agent(name="default", model=model, tools=[report], workspace=True)
    async with replica(nats_url, namespace, agent), caller(nats_url, namespace) as bus:
        yield bus


async def clicked(link, method="GET", headers=None):
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as browser:
        return await browser.request(method, link, headers=headers)


def file_parts(messages):
    return [part for message in messages for part in message["parts"] if part["type"] == "file"]


async def uploads(bus, session):
    return {one["path"]: one["size"] for one in (await bus.call(session, "list_files", prefix="/uploads"))["files"]}


@pytest.mark.parametrize(("sdk", "route", "view"), [("ai", "ai-sdk-7.1", None), ("ai6", "ai-sdk", "chat")])
@pytest.mark.slow
async def test_the_ai_sdk_shows_an_output_live_and_in_the_history(clients, http, model, sdk, route, view):
    model.add(WRITE, [hold := Hold(), "Here."], Call("report", text="draft"), Call("report", text="c,d"), "Again.")
    chat = await clients.chat(sdk, route, headers=(headers := token(view=view)))
    answered = chat.call("sendMessage", {"text": "Report."})

    async def shown():
        return file_parts((await chat.call("look"))["messages"])

    [live] = await until(shown, what="a file before the answer ends")
    hold.release()
    await answered
    assert (live["mediaType"], (await clicked(live["url"])).text) == ("text/csv", "a,b")

    await chat.say("Change it.")
    loaded = file_parts((await http.get(f"{BASE}/{route}/c/messages", headers=headers)).json())
    assert [part["filename"] for part in loaded] == [NAME, NAME]
    assert [(await clicked(part["url"])).text for part in loaded] == ["a,b", "c,d"]
    assert loaded[0]["url"] == live["url"]


async def test_a_link_opens_one_version_of_one_file_for_an_hour_or_less_with_the_users_token(http, model, session_of):
    model.add(WRITE, "Here.")
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Report."}]}
    await http.post(f"{BASE}/ai-sdk", json={"id": "c", "messages": [message], "trigger": "submit-message"})
    [part] = file_parts((await http.get(f"{BASE}/ai-sdk/c/messages", headers=token(ttl_s=60))).json())
    link, session = httpx.URL(part["url"]), f"/v1/sessions/{await session_of()}"
    claims = jwt.decode(link.params["token"], options={"verify_signature": False})

    assert (await clicked(link)).text == (await clicked(link, headers=token())).text == "a,b"
    assert claims["exp"] <= time.time() + 60
    [later] = file_parts((await http.get(f"{BASE}/ai-sdk/c/messages", headers=token(ttl_s=86_400))).json())
    lasting = jwt.decode(httpx.URL(later["url"]).params["token"], options={"verify_signature": False})
    assert claims["exp"] < lasting["exp"] <= time.time() + 3_600
    assert (await clicked(link, headers=token("bo"))).status_code == 404
    for method, other in [
        ("GET", link.copy_remove_param("token")),
        ("GET", link.copy_remove_param("seq")),
        ("GET", link.copy_set_param("token", jwt.encode(claims | {"exp": 1}, SECRET))),
        ("GET", link.copy_set_param("token", jwt.encode(claims, SECRET[::-1]))),
        *(("GET", link.copy_with(path=session + rest)) for rest in ("/files/private.txt", "/files", "/events")),
        ("GET", link.copy_with(path=f"{BASE}/ai-sdk/c/messages")),
        ("PUT", link),
        ("DELETE", link),
    ]:
        assert (await clicked(other, method)).status_code in (401, 403), other


@pytest.mark.slow
async def test_ag_ui_shows_an_output_in_its_calls_result_and_the_backends_as_an_activity(
    clients, bus, model, session_of
):
    model.add(WRITE, [hold := Hold(), "Here."])
    thread = await clients.thread(headers=(headers := token(view="chat")))
    await thread.call("addMessage", {"id": "m", "role": "user", "content": "Report."})
    run = thread.call("runOnce", {})
    await hold.reached()
    await bus.call(await session_of(), "write_file", path="/outputs/b.png", data="Yg==")
    hold.release()
    await run
    await (loaded := await clients.thread(headers=headers)).run()

    for messages in (await thread.messages(), await loaded.messages()):
        [[document]] = [one["content"] for one in messages if one["role"] == "tool"]
        [image] = [one["content"] for one in messages if one["role"] == "activity"]
        assert (document["type"], document["metadata"], image["type"]) == ("document", {"filename": NAME}, "image")
        assert [(await clicked(part["source"]["value"])).text for part in (document, image)] == ["a,b", "b"]
    model.add("Sure.")
    await loaded.say("Thanks.")


@pytest.mark.slow
async def test_a2a_shows_an_output_as_an_artifact_that_a_new_version_replaces(clients, model):
    model.add(Call("report", text="draft"), WRITE, "Here.")
    peer = await clients.peer()

    task = await Task().read(peer.send_message(a2a_message("Report.")))
    fetched = await peer.get_task(a2a.GetTaskRequest(id=task.id))

    assert list(task.artifacts[f"/outputs/{NAME}"]) == list(fetched.artifacts[1].parts)
    [part] = fetched.artifacts[1].parts
    assert (part.filename, part.media_type, (await clicked(part.url)).text) == (NAME, "text/csv", "a,b")
    assert len(task.artifacts) == len(fetched.artifacts) == 2


SIZES = [200_000, pytest.param(20 * 2**20, marks=pytest.mark.slow)]


def encoded(size):
    return base64.b64encode(random.Random(size).randbytes(size)).decode()


@pytest.mark.parametrize("size", SIZES)
async def test_an_upload_of_the_ai_sdk_is_a_link_in_the_history_and_can_be_regenerated(
    http, bus, model, session_of, size
):
    async def send(message, **fields):
        body = {"id": "c", "messages": [message], "trigger": "submit-message"} | fields
        return await http.post(f"{BASE}/ai-sdk", json=body, timeout=60)

    model.add("First.", "Second.")
    file = {"type": "file", "mediaType": "application/zip", "filename": "a.zip"}
    message = {"id": "m", "role": "user", "parts": [file | {"url": f"data:application/zip;base64,{encoded(size)}"}]}
    assert "First." in (await send(message)).text
    loaded = (await http.get(f"{BASE}/ai-sdk/c/messages")).json()[0]
    assert base64.b64encode((await clicked(loaded["parts"][0]["url"])).content).decode() == encoded(size)

    assert "First." in (await send(message, messageId="m")).text
    assert "Second." in (await send(loaded, trigger="regenerate-message")).text
    assert await uploads(bus, await session_of()) == {"/uploads/a.zip": size}

    await bus.call(await session_of(), "write_file", path="/private", data="YQ==")
    private = file | {"url": loaded["parts"][0]["url"].replace("/uploads/a.zip", "/private")}
    assert "fetches no URL" in (await send(loaded, id="another chat")).text
    assert "fetches no URL" in (await send(message | {"id": "n", "parts": [private]})).text


async def test_a_picture_is_saved_and_its_message_is_known_when_repeated_or_regenerated(http, bus, model, session_of):
    async def send(message, **fields):
        body = {"id": "c", "messages": [message], "trigger": "submit-message"} | fields
        return (await http.post(f"{BASE}/ai-sdk", json=body, timeout=60)).text

    model.add("First.", "Second.")
    url = "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(5)).decode()
    message = {"id": "m", "role": "user", "parts": [{"type": "file", "mediaType": "image/png", "url": url}]}
    assert "First." in await send(message)
    loaded = (await http.get(f"{BASE}/ai-sdk/c/messages")).json()[0]

    assert [part["url"] for part in loaded["parts"]] == [url]
    assert "First." in await send(message, messageId="m")
    assert "Second." in await send(loaded, trigger="regenerate-message")
    assert await uploads(bus, await session_of()) == {"/uploads/image.png": 13}


@pytest.mark.parametrize("size", SIZES)
async def test_an_upload_of_ag_ui_is_not_taken_for_an_edit_when_its_run_is_posted_again(
    http, bus, model, session_of, size
):
    model.add("First.")
    source = {"type": "data", "value": encoded(size), "mimeType": "image/png" if size > 10**7 else "audio/wav"}
    content = [{"type": "document", "source": source, "metadata": {"filename": "a"}}]
    run = {"threadId": "c", "runId": "r", "messages": [{"id": "m", "role": "user", "content": content}]}

    for _ in range(2):
        assert "First." in (await http.post(f"{BASE}/ag-ui", json=run, timeout=60)).text
    assert (len(model.requests), await uploads(bus, await session_of())) == (1, {"/uploads/a": size})


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.slow
async def test_a2a_takes_an_upload_of_any_type(clients, model, size):
    model.add("Got it.")
    peer, data = await clients.peer(), base64.b64decode(encoded(size))

    task = await Task().read(peer.send_message(a2a_message(a2a.Part(raw=data, media_type="video/mp4", filename="a"))))

    [part] = (await peer.get_task(a2a.GetTaskRequest(id=task.id))).history[0].parts
    assert task.text == "Got it." and (await clicked(part.url)).content == data
