"""`connect_sync`. Each program runs in a thread, while the test's own loop runs the services."""

import ast
import asyncio
import os
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.client import sync_stub
from tests.support.desk import desk
from tests.support.stack import ROOT
from turnstream import Agent, CancellationToken, CommandError, RemoteTool, RunCancelled, connect_sync, tool
from turnstream.testing import Call, Hold, ScriptedModel

__all__ = ["desk"]


@pytest.fixture
async def client(desk, nats_url, namespace):
    desk.model = ScriptedModel(then=lambda request: request.messages[-1].text)
    await desk.serve(
        Agent(name="default", model=desk.model, tools=[RemoteTool("remote", description="Served by the client.")])
    )
    with connect_sync(nats_url, namespace=namespace) as client:
        yield client


async def test_it_redacts_by_text_and_by_seq(client):
    def program():
        session = client.create_session()
        session.run("My card is 4111 1111.")

        [done] = session.redact("4111 1111", actor="dana").sessions
        asked, answer = session.messages()
        assert (done.session_id, asked.text) == (session.id, "My card is [redacted].")
        session.redact(seq=answer.seq, replacement="Gone.")
        assert session.messages()[1].text == "Gone."
        assert "4111 1111" not in repr(list(client.feed(follow=False)))
        with pytest.raises(CommandError, match="exactly one"):
            session.redact()

    await asyncio.to_thread(program)


async def test_every_kind_of_method_has_its_twin(client, desk):
    @tool
    def remote():
        return len(list(client.sessions()))

    def program():
        session = client.create_session(key="k")
        assert (session.created, session.run("[1]", output_type=list[int]).output) == (True, [1])
        assert [event.type for event in session.stream("Hi.")][-1] == "agent_settled"
        session.input().push("Later.")
        assert session.get_state().steering == ["Later."]
        with client.serve_tools([remote]):
            desk.model.add(Call("remote"))
            assert session.fork().run("Count.").text == "2"
        with pytest.raises(CommandError, match="not a session id"):
            client.open_session("no such")
        texts = []
        for _ in range(2):
            with client.feed(durable="reader", types=["input_finished"]) as feed:
                texts.append((next(iter(feed)).text, len(feed.hash)))
        assert texts == [("[1]", 64), ("Hi.", 64)]

    await asyncio.to_thread(program)


async def test_many_threads_share_one_client_and_any_may_cancel(client, desk):
    def talk(number):
        return client.create_session().run(str(number)).text

    with ThreadPoolExecutor(8) as pool:
        assert await asyncio.to_thread(list, pool.map(talk, range(16))) == list(map(str, range(16)))

    desk.model.add(hold := Hold())
    token = CancellationToken()
    running = asyncio.create_task(asyncio.to_thread(lambda: client.create_session().run("Go.", cancel=token)))
    await hold.reached()
    threading.Thread(target=token.cancel).start()
    with pytest.raises(RunCancelled):
        await running


async def test_a_closed_client_says_so(client):
    session = await asyncio.to_thread(client.create_session)
    client.close()

    with pytest.raises(CommandError, match="closed"):
        session.get_state()


async def test_a_lazy_history_is_read_in_the_callers_thread(client):
    def program():
        with closing(sqlite3.connect(":memory:")) as database:
            rows = database.execute("values ('user', 'Hello'), ('assistant', 'Hi')")
            session = client.create_session(messages=({"role": role, "content": text} for role, text in rows))
        return [message.text for message in session.messages()]

    assert await asyncio.to_thread(program) == ["Hello", "Hi"]


UNDER_GEVENT = """
import asyncio, os, sys
from turnstream import connect_sync  # Before the patch, as with Gunicorn's --preload.
from gevent import monkey, spawn
monkey.patch_all()

def view(text):
    with connect_sync(sys.argv[1], namespace=sys.argv[2]) as own:
        return own.create_session().run(text).text, asyncio._get_running_loop()

print([greenlet.get() for greenlet in [spawn(view, text) for text in "ab"]], flush=True)
client = connect_sync(sys.argv[1], namespace=sys.argv[2])
session, parents_loop = client.create_session(), client._made_in._loop
if not (child := os.fork()):
    print(session.run("child").text, parents_loop.is_running(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
print(session.run("parent").text, asyncio.run(asyncio.sleep(0, "own loop")))
"""


@pytest.mark.slow
async def test_under_gevent_the_application_never_seems_to_be_in_async_code(client, nats_url, namespace):
    command = [sys.executable, "-W", "ignore", "-c", UNDER_GEVENT, nats_url, namespace]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=60)

    assert (done.stdout, done.stderr) == ("[('a', None), ('b', None)]\nchild False\nparent own loop\n", "")


FORKING = """
import gc, os, sys
from turnstream import TurnstreamError, connect_sync

client = connect_sync(sys.argv[1], namespace=sys.argv[2])
session = client.create_session()
watched = session.watch()
next(watched)
for number in range(2):
    if not (child := os.fork()):
        try:
            next(watched)
        except TurnstreamError:
            print(session.run(f"child {number}").text, flush=True)
        client.close()
        gc.collect()
        sys.exit()
    os.waitpid(child, 0)
print(session.run("parent").text, next(watched).seq)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system has no fork().")
async def test_a_forked_child_connects_anew_and_leaves_its_parent_connected(client, nats_url, namespace):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, nats_url, namespace]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=60)

    assert (done.stdout, done.stderr) == ("child 0\nchild 1\nparent 2\n", "")


def test_the_stub_is_that_of_the_async_classes():
    def definitions(text):
        return [ast.unparse(node) for node in ast.parse(text).body if not isinstance(node, ast.ImportFrom)]

    assert definitions(sync_stub.STUB.read_text()) == definitions(sync_stub.source()), sync_stub.__doc__


TYPED = """
from typing import assert_type
from turnstream import Agent, Session, SyncSession, ToolContext, connect_sync, replies

session = connect_sync().create_session()
assert_type(session.fork(), SyncSession)
assert_type(session.run("Go.", output_type=list[int]).output, list[int])
assert_type(session.run("Go.", output_type=int | str).output, int | str)
assert_type(session.prompt("Go.", wait=True), replies.Finished)
session.steer(7)  # type: ignore[arg-type]

async def typed(session: Session, ctx: ToolContext[bytes]) -> None:
    assert_type((await session.run("Go.", agent=Agent(name="a", output_type=int))).output, int)
    assert_type(ctx.deps, bytes)
"""


@pytest.mark.slow
def test_mypy_knows_the_types(tmp_path):
    (program := tmp_path / "typed.py").write_text(TYPED)
    done = subprocess.run([sys.executable, "-m", "mypy", program], cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
