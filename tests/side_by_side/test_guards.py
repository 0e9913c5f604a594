"""The release knows neither `before_log` nor `post_answer`, so it must not handle a text of an agent that has one."""

import pytest

from tests.side_by_side.agents import agent
from tests.side_by_side.deployment import ReleaseFailed
from tests.support.cards import CARD, has_card, mask, stored
from tests.support.stack import Refused
from turnstream import ConfigError, Hooks

pytestmark = pytest.mark.slow

either = pytest.mark.parametrize("hooks", [Hooks(before_log=mask), Hooks(post_answer=lambda ctx, message: None)])


@either
@pytest.mark.parametrize("service", ["api", "turns"])
async def test_a_guarded_agent_does_not_start_beside_the_release(site, hooks, service):
    old = await site.release(service)

    with pytest.raises(ConfigError, match=f"would pass over: {service} on .* Upgrade or stop them first"):
        await site.checkout("turns", agents=[agent(hooks=hooks)])

    await old.aclose()
    await site.checkout("api", "turns", agents=[agent(hooks=hooks)])
    assert await site.run(await site.session(), "Hello.") == "checkout answers"


@either
async def test_a_release_that_starts_later_takes_nothing_for_a_guarded_agent(site, hooks):
    ours = await site.checkout("api", "turns", agents=[agent(hooks=hooks)])
    session = await site.session()
    await ours.aclose()

    with pytest.raises(ReleaseFailed):
        await site.release("turns")
    await site.release("api", agents=["helper"])

    with pytest.raises(Refused):
        await site.session(name=CARD)
    with pytest.raises(Refused, match="stored in format 3"):
        await site.api.call(session, "steer", message=CARD)
    await site.session(agent="helper")
    assert not has_card(await stored(site.api.nc, site.api.namespace))
