"""A chat whose agent has a workspace, where the log has only the path of a large upload."""

from base64 import b64encode

import pytest

import turnstream
from tests.gateway.front_ends.site import BASE
from tests.support.stack import caller, replica
from turnstream import Agent

pytestmark = pytest.mark.slow

LEDGER = b"rent,1200\n" * 20_000


@pytest.fixture
async def bus(nats_url, namespace, model):
    agent = Agent(name="default", model=model, workspace=True)
    async with replica(nats_url, namespace, agent), caller(nats_url, namespace) as bus:
        yield bus


async def test_a_message_with_a_large_upload_can_be_repeated_and_regenerated_after_a_reload(
    http, model, session_of, nats_url, namespace
):
    model.add("A", "B")
    url = f"data:text/csv;base64,{b64encode(LEDGER).decode()}"
    part = {"type": "file", "mediaType": "text/csv", "filename": "a.csv", "url": url}
    body = {"id": "c", "trigger": "submit-message", "messages": [{"id": "m", "role": "user", "parts": [part]}]}

    answers = [await http.post(f"{BASE}/ai-sdk", json=body) for _ in range(2)]
    reloaded = (await http.get(f"{BASE}/ai-sdk/c/messages")).json()[:1]
    answers.append(
        await http.post(f"{BASE}/ai-sdk", json=body | {"trigger": "regenerate-message", "messages": reloaded})
    )

    assert [f'"delta":"{text}"' in answer.text for text, answer in zip("AAB", answers, strict=True)] == [True] * 3
    async with turnstream.connect(nats_url, namespace=namespace) as client:
        files = (await client.open_session(await session_of())).files
        assert [await files.read(file.path) for file in await files.list()] == [LEDGER]
