"""Through each front end, a card number is not stored, and a blocked answer is not shown."""

import re

import pytest

from tests.gateway.front_ends.clients import Task, a2a_message
from tests.gateway.front_ends.site import heard, token
from tests.gateway.support import serving
from tests.support.cards import CARD, has_card, stored
from tests.support.stack import caller, replica
from turnstream import Agent, Block, Hooks
from turnstream.gateway import gateway
from turnstream.gateway.adapters.from_user import digest_of

pytestmark = pytest.mark.slow


@pytest.fixture
async def services(nats_url, namespace, model):
    hooks = Hooks(
        before_log=lambda ctx, text: re.sub(r"\d{16}", "[card]", text),
        post_answer=lambda ctx, message: Block("No cards.") if CARD in message.text else None,
    )
    async with replica(nats_url, namespace, Agent(name="default", model=model, client_tools=True, hooks=hooks)) as one:
        yield one


@pytest.fixture
async def bus(services, nats_url, namespace):
    async with caller(nats_url, namespace) as bus:
        yield bus


@pytest.fixture
async def http(services, bus, namespace):
    async with gateway(bus.nc, namespace, "127.0.0.1", 0, services.store.guards) as app, serving(app) as http:
        http.headers.update(token())
        yield http


async def through_ai_sdk(clients, text):
    chat = await clients.chat()
    await chat.call("sendMessage", {"text": text})
    return await chat.call("look")


async def through_ag_ui(clients, text):
    thread = await clients.thread()
    return await thread.say(text, context=[{"description": "The form", "value": text}])


async def through_a2a(clients, text):
    task = await Task().read((await clients.peer()).send_message(a2a_message(text)))
    return vars(task)


each = pytest.mark.parametrize("say", [through_ai_sdk, through_ag_ui, through_a2a])


@each
async def test_a_card_number_is_not_stored_and_an_answer_that_passes_is_shown(clients, bus, model, say):
    model.add("Thank you.")

    assert "Thank you." in repr(await say(clients, f"Take {CARD}."))

    assert heard(model)[0].startswith("Take [card].") and not has_card(await stored(bus.nc, bus.namespace))


@each
async def test_a_blocked_answer_is_not_shown(clients, model, say):
    model.add(f"It is {CARD}.")

    shown = repr(await say(clients, "Which card?"))

    assert "No cards." in shown and not has_card(shown)


async def test_no_stored_id_is_made_from_the_number_and_a_resend_is_no_edit(clients, bus, model):
    model.add("Thank you.", "Thank you too.")
    thread, text = await clients.thread(), f"Take {CARD}."
    await thread.call("addMessage", message := {"id": "m", "role": "user", "content": text})
    await thread.run()
    again = await clients.thread()
    await again.call("addMessage", message)
    await again.run()
    assert len(model.requests) == 1

    everything = (await stored(bus.nc, bus.namespace)).decode(errors="replace")
    for said, is_stored in (text, False), ("Take [card].", True):
        digest = digest_of(said, [])
        assert (digest_of("m", digest, 0) in everything) == is_stored


async def test_an_a2a_context_tells_nothing_of_its_first_message_and_a_reused_id_gets_another(clients, model):
    model.add("One.", "Two.")
    peer, first, other = await clients.peer(), a2a_message("Pin 1234."), a2a_message("Hello.")
    other.message.message_id = first.message.message_id

    tasks = [await Task().read(peer.send_message(one)) for one in (first, other, first, other)]

    assert [task.text for task in tasks] == ["One.", "Two.", "One.", "Two."]
    assert tasks[0].context_id == digest_of(first.message.message_id) != tasks[1].context_id
