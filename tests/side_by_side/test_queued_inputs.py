"""One queued input is dropped, edited or run."""

import pytest

from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("command", "fields"), [("edit_input", {"message": "Changed."}), ("run_input", {"wait": True})]
)
async def test_dropping_keeps_the_format_and_editing_or_running_raises_it(site, command, fields):
    await site.checkout(*SERVICES)
    session = await site.session("Hello.")
    dropped, kept = [(await site.api.call(session, "follow_up", message=text))["inputId"] for text in "ab"]
    await site.api.call(session, "clear_queue", inputIds=[dropped])
    await site.check(session)

    await site.api.call(session, command, inputId=kept, **fields)
    await site.check(session, formats={1, 2})
