"""Each test breaks the checkout in a way that the release would suffer from, and expects the checks to notice."""

import json

import pytest

from tests.side_by_side.deployment import ReleaseFailed
from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow


async def test_a_new_value_of_a_released_enum_on_the_feed_is_noticed(site):
    await site.checkout(*SERVICES)
    first = await site.session("Hello.")
    await site.check(first)
    novel = await site.event(first, "input_finished") | {"seq": 1_000, "outcome": "postponed"}
    await site.api.nc.request(f"{site.api.namespace}.events.{first}.input_finished", json.dumps(novel).encode())

    with pytest.raises(ReleaseFailed, match="postponed"):
        await site.check(await site.session("Hello."))
