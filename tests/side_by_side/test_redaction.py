"""The release cannot read a redacted log. So it must say so, and neither serve its cached copy nor touch the log."""

import pytest

from tests.redaction.conftest import CARD, holders_of
from tests.support.stack import Refused
from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("archived", [False, True], ids=["live", "archived"])
async def test_the_release_serves_no_cached_copy_and_leaves_a_redacted_log_whole(site, archived):
    await site.release(*SERVICES, archive_after_s=0 if archived else 1_000)
    session = await site.session(f"My card is {CARD}", "Thanks.")
    if archived:
        await site.archived(session)
    assert CARD in str(await site.api.call(session, "get_messages"))  # The release has it in its cache now.

    # Both api services share the requests. Whichever does not know the command refuses it.
    checkout = await site.checkout("api", "fanout")
    while True:
        try:
            await site.api.call(session, "redact", text=CARD, wait=True)
            break
        except Refused as refusal:
            if refusal.code != "unknown_command":
                raise
    await checkout.aclose()

    commands = {"get_messages": {}, "get_events": {}, "get_commits": {}, "get_state": {}, "fork": {}}
    for command, body in (commands | {"prompt": {"message": "More."}}).items():
        with pytest.raises(Refused, match="format 3"):
            await site.api.call(session, command, **body)
    assert CARD not in str(await site.api.request("list", {}))
    assert await holders_of(site.api.nc, site.api.namespace) == []


async def test_the_checkout_takes_over_a_run_of_the_release_and_its_readers_follow(site):
    worker = await site.release("turns")
    await site.checkout("api", "fanout")
    session = await site.session(f"My card is {CARD}")
    await site.api.call(session, "prompt", message="call gated")
    await site.reached_gate("release")

    await site.api.call(session, "redact", text=CARD, wait=True)
    await worker.aclose()
    await site.checkout("turns")
    site.open_gate()

    assert await site.results(session) == ["checkout: passed"]
    assert await site.run(session, "More.") == "checkout answers"
    await site.check(session, format=3)
    assert await holders_of(site.api.nc, site.api.namespace) == []
