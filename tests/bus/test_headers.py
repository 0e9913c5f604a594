"""Our connection encodes plain headers itself, and leaves all others to nats-py."""

import nats.errors
import pytest

from turnstream.bus.connection import open_connection


@pytest.fixture
async def echo(nats_url):
    nc = await open_connection(nats_url, name="test")
    subscription = await nc.subscribe(inbox := nc.new_inbox())

    async def received(headers):
        await nc.publish(inbox, b"body", headers=headers)
        message = await subscription.next_msg(timeout=30)
        assert message.data == b"body"
        return message.headers

    yield received
    await nc.close()


@pytest.mark.parametrize("value", ["a:1/b", "two words", "Zoë"])
async def test_headers_arrive_as_they_were_sent(echo, value):
    assert await echo({"First": value, "ce-id": "1"}) == {"First": value, "ce-id": "1"}


async def test_a_value_with_a_line_end_adds_no_header(echo):
    assert await echo({"First": "a\r\nSecond: b"}) == {"First": "a  Second: b"}


async def test_a_name_that_is_no_token_is_refused(echo):
    with pytest.raises(nats.errors.BadHeaderError):
        await echo({"First: a": "b"})
