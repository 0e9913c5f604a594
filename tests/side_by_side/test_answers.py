"""Sessions with sources, the provider's own steps or incomplete answers, as the release's readers see them."""

import pytest

from tests.side_by_side import programs
from turnstream import Agent, Citation, TextContent
from turnstream.protocol.messages import ProviderStep, Usage
from turnstream.runtime import SERVICES
from turnstream.testing import ModelError, ScriptedModel, Stop

pytestmark = pytest.mark.slow

CITED = TextContent(text="At 21.", citations=[Citation(url="https://ferries.example")])


async def test_the_releases_readers_read_a_paused_search(site):
    class Searching:
        async def answer(self, request, draft):
            if request.messages[-1].role == "user":
                await draft.add(ProviderStep(name="web_search", data={"query": "ferry"}))
                draft.stop_reason = "paused"
            else:
                await draft.add(CITED)

    await site.checkout(*SERVICES, agents=[Agent(name="default", model=Searching())])
    await site.check(await site.session("When?"), format=3)


async def test_the_release_goes_on_from_citations_commentary_and_incomplete_answers(site):
    model = ScriptedModel([], [TextContent(text="I look.", commentary=True), CITED], ["It was a", Stop("length")])
    await site.release("api", "fanout")
    new_worker = await site.checkout("turns", agents=[Agent(name="default", model=model)])
    session = await site.session("When?")
    assert (await site.api.call(session, "prompt", message="More.", wait=True))["outcome"] == "failed"

    await new_worker.aclose()
    await site.release("turns")
    assert "At 21." in await site.run(session, "recite")
    await site.check(session)


async def test_the_release_goes_on_from_an_answer_that_names_the_models_that_were_passed_over(site):
    busy, spare = ScriptedModel(ModelError("transient", "Too busy."), id="busy"), ScriptedModel("Here.", id="spare")
    await site.release("api", "fanout")
    new_worker = await site.checkout("turns", agents=[Agent(name="default", model=busy, fallback=[spare])])
    session = await site.session("Hello.")
    await new_worker.aclose()
    await site.release("turns")

    assert await site.run(session, "recite") == "Hello. Here. recite"

    answer = (await site.event(session, "turn_end"))["message"]
    assert answer["passedOver"] == [{"model": "busy", "errorMessage": "Too busy."}]
    await site.check(session)


async def test_the_release_adds_to_a_usage_that_was_estimated(site):
    model = ScriptedModel(["Hello.", Usage(input=7, total_tokens=7, estimated=True)])
    await site.release("api", "fanout")
    new_worker = await site.checkout("turns", agents=[Agent(name="default", model=model)])
    session = await site.session("Hello.")
    await new_worker.aclose()
    await site.release("turns")

    await site.run(session, "Hello.")

    assert (await site.api.call(session, "get_state"))["usage"]["totalTokens"] == 107
    await site.check(session)


async def test_the_releases_client_reads_output_with_its_type(site):
    await site.checkout(*SERVICES)

    assert await site.old_client(programs.run_for_output) == {"ok": True}
