"""A worker, and then a gateway, is killed in the middle of an answer. Each client must end with it once, and whole."""

import asyncio
import socket
from contextlib import AsyncExitStack

import pytest
from a2a import types as a2a

from tests.gateway.front_ends.clients import Task, a2a_message, user_message
from tests.gateway.front_ends.site import Clients
from tests.support.model_server import ModelServer
from tests.support.stack import ServiceProcess, replica
from tests.support.waiting import until

pytestmark = pytest.mark.slow


async def test_every_client_ends_with_the_answer_once_and_whole(node, nats_url, namespace, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    async with ModelServer() as model, replica(nats_url, namespace, only=["api"]), AsyncExitStack() as stack:
        config = tmp_path / "turnstream.toml"
        config.write_text(
            f'[models.m]\napi = "openai-chat"\nid = "m"\nbase_url = "{model.url}/v1"\n[agents.default]\nmodel = "m"\n'
        )

        async def start(*flags):
            process = stack.enter_context(ServiceProcess(nats_url, namespace, config, "--only", *flags))
            await until(lambda: "Serving" in process.log.read_text(), timeout_s=60)
            return process

        async def all_show(text):
            for client in (six, seven, thread):
                await client.shows(text)
            await until(lambda: task.text == text, timeout_s=30)

        worker, gateway = await asyncio.gather(start("turns"), start("fanout", "--http", address))
        clients = Clients(f"http://{address}", stack, lambda: node)
        six, seven = await clients.chat("ai6", id="6"), await clients.chat("ai", "ai-sdk-7.1", id="7")
        thread, peer, task = await clients.thread(messages=[user_message("Go.")]), await clients.peer(), Task()
        model.script(*[{"text": "Lost words", "hold": "never"}] * 4, *[{"text": "Half and whole.", "hold": "h"}] * 4)
        streams = [
            *(chat.call("sendMessage", {"text": "Go."}) for chat in (six, seven)),
            thread.call("runOnce", {"runId": "r"}),
            asyncio.create_task(task.read(peer.send_message(a2a_message("Go.")))),
        ]
        await all_show("Lost ")

        worker.kill()
        await start("turns")
        await seven.shows("Half ")
        await thread.shows("Half ")
        await six.shows("Lost Half ")  # Version 6 cannot take text back until it resumes.
        await until(lambda: task.text == "Half ")
        gateway.kill()
        await asyncio.gather(*streams, return_exceptions=True)
        await start("fanout", "--http", address)
        subscription, task = peer.subscribe(a2a.SubscribeToTaskRequest(id=task.id)), Task()
        streams = [
            *(chat.call("resumeStream") for chat in (six, seven)),
            thread.call("runOnce", {"runId": "r"}),
            asyncio.create_task(task.read(subscription)),
        ]
        await all_show("Half ")
        await until(seven.is_streaming)
        model.release("h")
        await asyncio.gather(*streams)

        for client in (six, seven, thread):
            assert await client.said() == [("user", "Go."), ("assistant", "Half and whole.")]
        assert (task.state, task.text, model.count) == ("COMPLETED", "Half and whole.", 8)
