"""The wire protocol, against responders written with nats-py alone."""

import asyncio
import contextlib
import http.server
import json
import threading
import time

import pytest

from tests.support.waiting import until
from turnstream.agents import Agent, GuestGone, RemoteTool, fetch_guest, host
from turnstream.testing import RecordingContext

SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
TRACEPARENT = f"00-{'a' * 32}-{'b' * 16}-01"


@pytest.fixture
async def refund(nc, subjects):
    async with contextlib.AsyncExitStack() as stack:

        async def refund(responder=None, schema=SCHEMA, **options):
            if responder:
                await nc.subscribe(subjects.tool("refund"), cb=responder)
            agent = Agent(name="a", tools=[RemoteTool("refund", description="", schema=schema, **options)])
            hosted = await stack.enter_async_context(host(agent, nc, subjects))
            return (await hosted.tools())["refund"]

        yield refund


def answering(nc, body, headers=None):
    async def respond(message):
        await nc.publish(message.reply, body, headers=headers)

    return respond


async def test_a_responder_gets_the_documented_request_and_may_answer_with_a_string(nc, refund):
    seen = []

    async def respond(message):
        seen.append(message)
        await message.respond(b'{"content": "done", "details": {"cents": 5}, "extra": 1}')

    ctx = RecordingContext(metadata={"user": 7})
    ctx.traceparent = TRACEPARENT
    before_ms = int(time.time() * 1000)
    reply = await ctx.run(await refund(respond, timeout_s=60), order=1)

    assert (reply.text, reply.details, reply.is_error) == ("done", {"cents": 5}, False)
    assert json.loads(seen[0].data) == {
        "sessionId": "test-session",
        "runId": "test-run",
        "toolCallId": "test-call",
        "args": {"order": 1},
        "idempotencyKey": "test-key",
        "waitId": "test-wait",
        "metadata": {"user": 7},
    }
    assert seen[0].headers["traceparent"] == TRACEPARENT
    assert before_ms <= int(seen[0].headers["Turnstream-Deadline"]) - 60_000 <= time.time() * 1000


async def test_a_responder_uses_the_callbacks_and_is_told_of_its_mistakes(nc, refund):
    answers = []

    def add(a: int, b: int):
        return a + b

    async def respond(message):
        callback = message.headers["Turnstream-Callback"]
        await nc.publish(f"{callback}.progress", b"not json")
        await nc.publish(f"{callback}.progress", b'{"content": "half"}')
        for verb, body in [
            ("call", b'{"name": "add", "args": {"a": 1, "b": 2}}'),
            ("entry", b'{"customType": "note", "data": [1]}'),
            ("entry", b"{}"),
            ("chunk", b'{"content": "in two '),
        ]:
            answers.append(json.loads((await nc.request(f"{callback}.{verb}", body, timeout=10)).data))
        await message.respond(b'parts"}')

    ctx = RecordingContext(tools=[add])
    assert (await ctx.run(await refund(respond), order=1)).text == "in two parts"
    assert ([update.text for update in ctx.updates], ctx.entries) == (["half"], [("note", [1])])
    assert answers[:2] == [{"content": [{"type": "text", "text": "3"}]}, {}]
    assert "customType" in answers[2]["error"]["message"]


async def test_a_callback_is_not_answered_on_one_of_the_services_own_subjects(nc, subjects, refund):
    watcher = await nc.subscribe(subjects.api("get_state", "other"))

    async def respond(message):
        chunk = f"{message.headers['Turnstream-Callback']}.chunk"
        await nc.publish(chunk, b'{"content"', reply=watcher.subject)
        await nc.request(chunk, b":", timeout=10)
        await message.respond(b'"done"}')

    assert (await RecordingContext().run(await refund(respond), order=1)).text == "done"
    assert watcher.pending_msgs == 0


async def test_bad_or_oversized_arguments_are_refused_without_a_request(nc, subjects, refund):
    requests = await nc.subscribe(subjects.tool("refund"))
    tool = await refund()
    wrong = await RecordingContext().run(tool, order="seven")
    large = await RecordingContext().run(tool, order=1, note="x" * nc.max_payload)
    await nc.flush()
    assert (wrong.is_error, large.is_error, requests.pending_msgs) == (True, True, 0)
    assert "- order: 'seven' is not of type 'integer'" in wrong.text
    assert "Send less" in large.text


async def test_a_schemas_reference_is_never_fetched(refund):
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        tool = await refund(schema={"type": "object", "$ref": f"http://127.0.0.1:{server.server_port}/schema"})
        problem = await tool.check({})
        server.shutdown()
    assert ("schema is faulty" in problem, fetched) == (True, [])


@pytest.mark.parametrize(
    ("body", "headers", "words"),
    [
        (b"refunded", None, "Not valid JSON"),
        (b"\xff", None, "Not valid JSON"),
        (b"", None, "`content`"),
        (b"[1]", None, "Expected a JSON object"),
        (b'{"content": [{"type": "audio"}]}', None, "audio"),
        (b"[" * 100_000, None, "nests deeper"),
        (b"", {"Nats-Service-Error": "out of cash"}, "out of cash"),
        (b'{"content": "no such order", "isError": true}', None, "no such order"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_malformed_or_failed_reply_is_an_error_that_the_model_can_read(nc, refund, body, headers, words):
    reply = await RecordingContext().run(await refund(answering(nc, body, headers)), order=1)
    assert reply.is_error
    assert words in reply.text


async def test_null_in_a_reply_is_an_absent_option(nc, refund):
    responder = answering(nc, b'{"content": "Refunded.", "details": null, "isError": null}', None)
    reply = await RecordingContext().run(await refund(responder), order=1)
    assert (reply.text, reply.is_error) == ("Refunded.", False)


async def test_a_call_waits_for_a_responder_that_starts_late(nc, subjects, refund):
    before = nc.stats["in_msgs"]
    call = asyncio.create_task(RecordingContext().run(await refund(), order=1))
    await until(lambda: nc.stats["in_msgs"] >= before + 2, what="two attempts with no responder")

    async def respond(message):
        await message.respond(json.dumps({"content": json.loads(message.data)["idempotencyKey"]}).encode())

    await nc.subscribe(subjects.tool("refund"), cb=respond)
    assert (await call).text == "test-key"


async def test_with_no_responder_by_the_deadline_the_model_learns_that_nothing_ran(subjects, refund):
    reply = await RecordingContext().run(await refund(timeout_s=0.3), order=1)
    assert (reply.is_error, reply.text) == (
        True,
        f"Timed out after 0.3 s. The tool did not run: nothing serves {subjects.tool('refund')}.",
    )


async def test_a_silent_responder_is_asked_once_and_told_of_the_timeout(nc, subjects, refund):
    requests = await nc.subscribe(subjects.tool("refund"))
    cancels = await nc.subscribe(f"{subjects.tool('refund')}.cancel.*")
    reply = await RecordingContext().run(await refund(timeout_s=0.2), order=1)
    assert (reply.is_error, reply.text) == (True, "Timed out after 0.2 s.")
    assert (await cancels.next_msg(10)).subject == (await requests.next_msg(10)).headers["Turnstream-Cancel"]
    assert requests.pending_msgs == 0


@pytest.mark.parametrize("tools", [None, [{"name": "a.*"}], [{"name": "a"}] * 2, [{"name": "a", "timeoutS": -1}]])
async def test_a_guest_with_an_unusable_definition_counts_as_gone(nc, subjects, tools):
    specs = tools and [{"description": "", "schema": {}} | tool for tool in tools]
    body = json.dumps({"name": "g", "instructions": "", "tools": specs}).encode()
    await nc.subscribe(subjects.guest("s", "t"), cb=answering(nc, body))
    with pytest.raises(GuestGone, match="definition cannot be used"):
        await fetch_guest(nc, subjects, "s", "t")
