import asyncio
import logging

import pytest

import turnstream
from tests.support.nats import NatsServer, free_port
from tests.support.waiting import until
from turnstream import CommandError, ConfigError, NatsOptions
from turnstream.bus.connection import open_connection, redact


async def test_an_unreachable_server_is_one_line_without_the_password(caplog):
    caplog.set_level(logging.DEBUG, "nats")
    port = free_port()

    with pytest.raises(CommandError) as refusal:
        await turnstream.connect(f"nats://ann:hunter2@127.0.0.1:{port}")

    assert refusal.value.code == "unavailable"
    assert str(refusal.value).startswith(f"Cannot connect to NATS at nats://127.0.0.1:{port}: connection refused.")
    assert "TURNSTREAM_NATS" in str(refusal.value)
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("nats://a:1,nats://b:2", "nats://a:1,nats://b:2"),
        ("tls://token@a:1", "tls://a:1"),
        ("ann:p,w/d@x@a:1", "a:1"),
        ("nats://ann:secret@a:1,nats://ann:secret@b:2", "nats://a:1,nats://b:2"),
        ("nats://ann:p,w@a:1, tls://token@b:2,nats://c:3", "nats://a:1,tls://b:2,nats://c:3"),
    ],
)
def test_a_url_is_shown_without_its_credentials(url, shown):
    assert redact(url) == shown


async def test_any_one_of_several_urls_will_do(nats_url):
    async with turnstream.connect(f"nats://127.0.0.1:{free_port()}, {nats_url}") as client:
        assert client.nc.is_connected
    assert client.nc.is_closed


async def test_a_wrong_token_is_forbidden_and_the_environment_gives_the_right_one(tmp_path, monkeypatch):
    with NatsServer(tmp_path, 'authorization { token: "right" }') as server:
        with pytest.raises(CommandError) as refusal:
            await turnstream.connect(server.url, options=NatsOptions(token="wrong"))
        monkeypatch.setenv("TURNSTREAM_NATS_TOKEN", "right")
        async with turnstream.connect(server.url) as client:
            assert client.nc.is_connected

    assert refusal.value.code == "forbidden"
    assert "right" not in repr(NatsOptions.from_env())


@pytest.mark.parametrize("option", ["credentials", "ca", "cert"])
@pytest.mark.parametrize("name", ["missing", "notes.txt"])
async def test_a_file_of_the_wrong_kind_is_a_configuration_error(nats_url, tmp_path, option, name):
    (tmp_path / "notes.txt").write_text("hello")

    with pytest.raises(ConfigError):
        await turnstream.connect(nats_url, options=NatsOptions(**{option: tmp_path / name}))


async def test_a_connection_outlasts_many_failed_attempts_and_tells_its_owner(tmp_path, caplog):
    reconnected, closed = asyncio.Event(), asyncio.Event()
    caplog.set_level(logging.DEBUG, "turnstream")

    async def on_reconnect():
        reconnected.set()

    async def on_closed():
        closed.set()

    with NatsServer(tmp_path) as server:
        nc = await open_connection(server.url, name="test", on_reconnect=on_reconnect, on_closed=on_closed)
        server.kill()
        await until(lambda: caplog.text.count("connection refused") >= 3)
        server.start()
        await asyncio.wait_for(reconnected.wait(), 10)
        assert not closed.is_set()
        await nc.close()

    assert closed.is_set()
    assert "Traceback" not in caplog.text
