"""A fallback's answer says why the models before it failed."""

from tests.support.cards import CARD, has_card, mask, stored
from turnstream import Agent, Hooks
from turnstream.testing import ModelError, ScriptedModel


async def test_the_error_of_a_model_before_a_fallback_is_logged_as_before_log_has_passed_it(desk):
    busy = ScriptedModel(ModelError("transient", f"{CARD} is too much."), id="busy")
    spare = ScriptedModel("Here.", id="spare")
    await desk.serve(Agent(name="default", model=busy, fallback=[spare], hooks=Hooks(before_log=mask)))
    session = await desk.session()

    assert (await session.run())["text"] == "Here."

    log = await stored(desk.nc, desk.namespace)
    assert b'"passedOver":[{"model":"busy","errorMessage":"[card] is too much."}]' in log
    assert not has_card(log)
