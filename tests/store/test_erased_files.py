"""With `overwrite_deleted`, a deleted session's text is in none of the server's files."""

import pytest

from tests.support.nats import NatsServer
from tests.support.server_files import blocks_with, has_dropped_logs
from tests.support.stack import caller, replica
from tests.support.waiting import until
from turnstream import Agent, Client, Storage
from turnstream.testing import ScriptedModel

SECRET = "a-secret-to-be-forgotten"


@pytest.mark.slow
async def test_nothing_is_left_of_a_session_that_was_uploaded_archived_woken_and_archived_again(tmp_path):
    def files_with_the_secret():
        return blocks_with(tmp_path, SECRET)

    async def all_archived():
        return [one.archived async for one in client.sessions()] == [True, True]

    agent = Agent(name="default", model=ScriptedModel(then="Noted.", context_window=10**7))
    storage = Storage(overwrite_deleted=True, archive_after_s=0)
    with NatsServer(tmp_path) as server:
        async with replica(server.url, "erased", agent, storage=storage), caller(server.url, "erased") as api:
            client = Client(api.nc, "erased")
            bystander = await client.create_session(name="Kept")
            history = [{"role": "user", "content": SECRET * 50_000}]
            labels = {"tenant": SECRET, "name": SECRET, "key": SECRET, "metadata": {"email": SECRET}}
            session = await client.create_session(messages=history, messages_format="openai", **labels)
            for text in (SECRET * 50_000, SECRET, SECRET):
                await bystander.run("Hello.")
                await session.run(text)
                await until(all_archived, timeout_s=60)
            assert [one.name async for one in client.sessions(tenant=SECRET, archived=True)] == [SECRET]
            assert files_with_the_secret()

            await api.call(session.id, "delete", wait=True)

            await until(lambda: not has_dropped_logs(tmp_path), what="the server to remove the dropped streams")
            assert files_with_the_secret() == []
