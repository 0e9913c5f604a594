"""Ratings, and what `input_finished` says of the agent, beside the release."""

import pytest

pytestmark = pytest.mark.slow


async def test_the_release_goes_on_with_a_session_that_the_checkout_answered_and_rated(site):
    await site.checkout("api")
    worker = await site.checkout("turns")
    await site.release("fanout")
    session = await site.session()
    finished = await site.api.call(session, "prompt", message="Hello.", wait=True)
    assert finished.keys() >= {"agent", "agentVersion", "durationMs"}
    await site.api.call(session, "rate", inputId=finished["inputId"], score=-1, comment="Too curt.")

    await worker.aclose()
    await site.release("turns")
    recited = await site.run(session, "recite")

    assert "Hello." in recited and "Too curt." not in recited
    await site.check(session, format=1)
