"""Sessions with sources, the provider's own steps or incomplete answers, as the release's readers see them."""

import pytest

from turnstream import Agent, Citation, TextContent
from turnstream.protocol.messages import ProviderStep
from turnstream.runtime import SERVICES
from turnstream.testing import ScriptedModel, Stop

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
    await site.check(await site.session("When?"), formats={1, 3})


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
