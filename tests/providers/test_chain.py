import asyncio

import pytest

from tests.providers.helpers import CHAT, Watched, request
from turnstream.protocol.messages import text_of
from turnstream.providers import HttpProvider, ModelError, ProviderModel, Providers
from turnstream.providers.chain import gate
from turnstream.testing import Hold, ScriptedModel

DOWN = ModelError("transient", "Down.")


def limited(wait_ms):
    return ModelError("transient", "Slow down.", retry_after_ms=wait_ms, status=429)


@pytest.fixture(autouse=True)
def quick_steps(monkeypatch):
    monkeypatch.setattr(gate, "RELEASE_STEP_S", 0.01)


async def ask(providers, *models, draft=None, **fields):
    async def request_for(model):
        return request(system=f"for {model.id}", **fields)

    draft = draft or Watched()
    await providers.complete_first(models, request_for, draft)
    return draft


async def test_a_429_that_names_a_wait_is_waited_out_within_the_call(caller, api):
    throttled = {"error": {"status": 429, "headers": {"retry-after-ms": "1"}}}
    assert text_of((await caller.ask(api, *[throttled] * 5, {"text": "At last."})).content()) == "At last."


@pytest.mark.parametrize("wait_ms", [None, 0, 7_200_000])
async def test_a_429_with_no_wait_or_one_of_hours_is_left_to_the_session_and_holds_up_nobody(wait_ms):
    providers, model = Providers(), ScriptedModel(limited(wait_ms), "Hello.")
    with pytest.raises(ModelError, match="Slow down"):
        await ask(providers, model)
    assert text_of((await ask(providers, model, max_wait_s=0)).content()) == "Hello."


async def test_a_crowd_waits_at_the_gate_while_one_call_at_a_time_tries_the_provider():
    providers, last_try = Providers(), Hold()
    model = ScriptedModel(limited(1), limited(1), limited(1), [last_try, "Hello."], then="Hello.")
    crowd = asyncio.gather(*(ask(providers, model) for _ in range(20)))
    await last_try.reached()
    assert len(model.requests) == 4
    last_try.release()
    assert len(await crowd) == 20
    assert len(model.requests) == 23


async def test_a_call_that_cannot_wait_so_long_fails_without_being_sent():
    providers, model = Providers(), ScriptedModel(limited(60_000))
    for _ in range(2):
        with pytest.raises(ModelError, match="Slow down") as caught:
            await ask(providers, model, max_wait_s=5)
        assert 50_000 < caught.value.retry_after_ms <= 60_001
    assert len(model.requests) == 1


async def test_a_limit_that_never_lifts_ends_the_call_at_its_deadline():
    with pytest.raises(ModelError, match="Slow down"):
        await ask(Providers(), ScriptedModel(then=limited(1)), max_wait_s=0.05)


async def test_max_concurrent_holds_further_calls_and_a_cancelled_call_frees_its_place():
    providers, holds = Providers(), [Hold(), Hold()]
    model = ScriptedModel(*holds, "Third.", max_concurrent=2)
    first, second, third = (asyncio.create_task(ask(providers, model)) for _ in range(3))
    await holds[1].reached()
    assert len(model.requests) == 2
    first.cancel()
    assert text_of((await third).content()) == "Third."
    holds[1].release()
    await second


@pytest.mark.parametrize("trouble", [DOWN, limited(60_000), ModelError("final", "No credit.")])
async def test_the_next_model_is_asked_at_once_and_later_calls_begin_with_it(trouble):
    providers, main, spare = Providers(), ScriptedModel(trouble, id="main"), ScriptedModel(then="Hi.", id="spare")
    for _ in range(2):
        assert (await ask(providers, main, spare))._answered_by is spare
    assert [asked.system for asked in main.requests + spare.requests] == ["for main", "for spare", "for spare"]


async def test_a_model_is_first_again_once_it_has_rested(monkeypatch):
    monkeypatch.setattr("turnstream.providers.chain.links.UNHEALTHY_S", 0)
    providers, main, spare = Providers(), ScriptedModel(DOWN, "Back."), ScriptedModel("Hi.")
    await ask(providers, main, spare)
    assert (await ask(providers, main, spare))._answered_by is main


@pytest.mark.parametrize("message", ["prompt is too long", "bad message", "Invalid schema for function 'add'"])
async def test_a_refusal_of_the_request_itself_goes_to_no_other_model(caller, server, message):
    main, spare = server.config(CHAT), ScriptedModel()
    server.script({"error": {"status": 400, "body": {"error": {"message": message}}}})
    with pytest.raises(ModelError, match=message):
        await ask(caller.providers, main, spare)
    assert caller.providers.healthy_first([main, spare])[0] is main


async def test_a_draft_never_holds_the_words_of_two_models():
    providers, draft = Providers(), Watched()
    main, spare = ScriptedModel(["Half", ModelError("transient", "Cut.")]), ScriptedModel("Whole.")
    with pytest.raises(ModelError) as caught:
        await ask(providers, main, spare, draft=draft)
    assert caught.value._has_fallback
    assert (text_of(draft.content()), draft._answered_by) == ("Half", main)
    assert text_of((await ask(providers, main, spare)).content()) == "Whole."


async def test_when_all_fail_the_error_is_one_that_may_pass():
    draft, models = Watched(), [ScriptedModel(ModelError("final", "No credit.")), ScriptedModel(DOWN)]
    with pytest.raises(ModelError, match="Down"):
        await ask(Providers(), *models, draft=draft)
    assert draft._answered_by is models[1]


async def test_a_wrapper_sees_the_exact_body_and_keeps_the_settings_of_what_it_wraps(server):
    class Recorded:
        def __init__(self, inner):
            self.inner, self.model, self.bodies = inner, inner.model, []

        async def answer(self, request, draft):
            request.on_body = self.bodies.append
            await self.inner.answer(request, draft)

    server.script({"text": "Hello."})
    async with HttpProvider(server.config(CHAT, context_window=9_000, api_key="sk-1")) as inner:
        model = ProviderModel(wrapper := Recorded(inner), max_tokens=50)
        assert text_of((await ask(Providers(), model)).content()) == "Hello."
    assert (model.api, model.id, model.context_window, model.max_tokens) == (CHAT, "scripted", 9_000, 50)
    assert f"content-length: {len(wrapper.bodies[0])}" in server.heads[0].lower()


async def test_when_none_answers_the_call_waits_for_the_limit_that_lifts_first():
    models = [ScriptedModel(DOWN), ScriptedModel(limited(1), "Soon."), ScriptedModel(limited(60_000))]
    assert text_of((await ask(Providers(), *models)).content()) == "Soon."


async def test_a_provider_that_stalls_fails_in_a_way_that_may_pass():
    model = ProviderModel(ScriptedModel(["Half", Hold()]), stall_timeout_s=0.01)
    with pytest.raises(ModelError, match="no progress") as caught:
        await ask(Providers(), model)
    assert caught.value.kind == "transient"
