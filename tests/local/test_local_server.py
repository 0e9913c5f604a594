import asyncio
import os
import signal
import socket
import stat
import sys
from contextlib import suppress
from urllib.parse import urlsplit

import nats
import nats.errors
import psutil
import pytest

from tests.support.stack import ServiceProcess, caller
from tests.support.waiting import until
from turnstream.local import binary, local_server
from turnstream.protocol.errors import CommandError

USER = """
import asyncio, pathlib, signal, sys
import nats
from turnstream.local import local_server

async def main():
    interrupted = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupted.set)
    async with local_server(pathlib.Path(sys.argv[1])) as url:
        print(url, flush=True)
        await interrupted.wait()
        async with await nats.connect(url, allow_reconnect=False) as nc:
            await nc.jetstream().account_info()

asyncio.run(main())
"""


@pytest.fixture
async def start_user(tmp_path):
    """Starts another process that uses the server until it is interrupted, and gives it and its URL."""
    users = []

    async def start():
        user = await asyncio.create_subprocess_exec(
            sys.executable, "-c", USER, tmp_path, stdout=asyncio.subprocess.PIPE, start_new_session=True
        )
        users.append(user)
        return user, (await user.stdout.readline()).decode().strip()

    yield start
    for user in users:
        with suppress(ProcessLookupError):
            user.kill()
        await user.wait()


def server_and_keeper(data):
    server = psutil.Process(int((data / "nats/server.pid").read_text()))
    return server, server.parent()


async def gone(*processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    await until(lambda: all(map(is_gone, processes)), what="the processes to end")


async def remember(url, value):
    async with await nats.connect(url) as nc:
        await (await nc.jetstream().create_key_value(bucket="notes")).put("note", value)


async def recall(url):
    async with await nats.connect(url) as nc:
        return (await (await nc.jetstream().key_value("notes")).get("note")).value


def fake_server(folder, monkeypatch, version):
    """A nats-server that only tells its version."""
    script = folder / "nats-server"
    script.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "nats-server: v{version}" || echo "no luck" >&2\n')
    script.chmod(0o755)
    monkeypatch.setenv("NATS_SERVER", str(script))


async def test_data_and_address_outlast_the_server_which_ends_with_its_user(tmp_path):
    data = tmp_path / 'a "folder" named $HOME é'
    async with local_server(data) as url:
        await remember(url, b"kept")
        server, keeper = server_and_keeper(data)
    assert not server.is_running()
    await gone(keeper)

    async with local_server(data) as url_again:
        assert await recall(url_again) == b"kept"
    assert url_again == url


async def test_only_the_owner_can_read_the_default_folder_or_use_the_port(tmp_path, monkeypatch):
    async def quiet(_):
        pass

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    async with local_server(None) as url:
        assert stat.S_IMODE((tmp_path / "turnstream/nats").stat().st_mode) == 0o700
        server, _ = server_and_keeper(tmp_path / "turnstream")
        assert {connection.laddr.ip for connection in server.net_connections()} == {"127.0.0.1"}
        assert urlsplit(url).username not in " ".join(server.cmdline())
        with pytest.raises(nats.errors.Error, match="Authorization"):
            await nats.connect(f"nats://127.0.0.1:{urlsplit(url).port}", allow_reconnect=False, error_cb=quiet)


async def test_racing_users_share_one_server_that_outlives_its_starter(tmp_path, start_user):
    users, urls = zip(*await asyncio.gather(*(start_user() for _ in range(3))), strict=True)
    server, keeper = server_and_keeper(tmp_path)

    async with local_server(tmp_path) as url:
        assert set(urls) == {url}
        for user in users:
            user.kill()
            await user.wait()
        await remember(url, b"still here")
        assert server_and_keeper(tmp_path) == (server, keeper)
    assert (tmp_path / "nats/server.log").read_text().count("Starting nats-server") == 1
    await gone(server, keeper)


async def test_users_that_come_and_go_always_find_a_working_server(tmp_path):
    async def visit(times):
        for _ in range(times):
            async with local_server(tmp_path) as url, await nats.connect(url, allow_reconnect=False) as nc:
                assert (await nc.jetstream().account_info()).streams == 0

    await asyncio.gather(visit(2), visit(4), visit(6))


async def test_nothing_is_left_when_the_last_user_is_killed(tmp_path, start_user):
    user, _ = await start_user()
    processes = server_and_keeper(tmp_path)
    user.kill()
    await gone(*processes)


async def test_ctrl_c_leaves_the_server_up_until_its_user_is_done(tmp_path, start_user):
    user, _ = await start_user()
    processes = server_and_keeper(tmp_path)
    assert user.pid not in {os.getpgid(process.pid) for process in processes}
    os.killpg(user.pid, signal.SIGINT)
    assert await user.wait() == 0
    await gone(*processes)


async def test_a_restart_works_after_everything_is_killed(tmp_path, start_user):
    user, url = await start_user()
    await remember(url, b"kept")
    server, keeper = server_and_keeper(tmp_path)
    for process in (keeper, server, user):
        process.kill()
    await gone(server, keeper)

    async with local_server(tmp_path) as url:
        assert await recall(url) == b"kept"


async def test_a_server_that_lost_its_keeper_is_adopted_and_not_started_twice(tmp_path):
    async with local_server(tmp_path):
        server, keeper = server_and_keeper(tmp_path)
        keeper.kill()
        await gone(keeper)
        async with local_server(tmp_path):
            assert server_and_keeper(tmp_path)[0] == server
    await gone(server)


async def test_a_killed_server_comes_back_at_the_same_address(tmp_path):
    async with local_server(tmp_path) as url:
        await remember(url, b"kept")
        server, _ = server_and_keeper(tmp_path)
        server.kill()
        await gone(server)
        async with local_server(tmp_path):
            assert await recall(url) == b"kept"


async def test_another_port_is_taken_when_the_old_one_is_in_use(tmp_path):
    async with local_server(tmp_path) as url:
        await remember(url, b"kept")
    with socket.create_server(("127.0.0.1", urlsplit(url).port)):
        async with local_server(tmp_path) as url:
            assert await recall(url) == b"kept"


async def test_each_write_is_synced(tmp_path):
    async with local_server(tmp_path):
        assert "sync_interval: always" in (tmp_path / "nats/server.conf").read_text()


async def test_the_store_is_limited_to_less_than_the_free_disk(tmp_path):
    async with local_server(tmp_path):
        limit_bytes = int((tmp_path / "nats/server.conf").read_text().split("max_file_store:")[1].split()[0])
    assert 0 < limit_bytes < psutil.disk_usage(str(tmp_path)).free


@pytest.mark.parametrize(
    ("version", "message"), [("2.11.0", "did not start: no luck"), ("2.9.10", r"is not nats-server 2\.10 or later")]
)
async def test_a_server_that_cannot_be_used_is_explained(tmp_path, monkeypatch, version, message):
    fake_server(tmp_path, monkeypatch, version)
    with pytest.raises(CommandError, match=message):
        async with local_server(tmp_path):
            pass


async def test_a_data_folder_that_is_a_file_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CommandError, match="Not a directory"):
        async with local_server(tmp_path / "file"):
            pass


def test_the_server_is_found_beside_python_and_otherwise_one_line_says_how_to_install_it(tmp_path, monkeypatch):
    fake_server(tmp_path, monkeypatch, "2.11.0")
    monkeypatch.delenv("NATS_SERVER")
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    monkeypatch.setattr(binary, "_SBIN_FOLDERS", ())
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert binary.find_nats_server() == str(tmp_path / "nats-server")

    (tmp_path / "nats-server").unlink()
    with pytest.raises(CommandError, match=r"\A.*apt install nats-server.*\Z"):
        binary.find_nats_server()


def test_an_old_server_on_the_path_gives_way_to_a_recent_one(tmp_path, monkeypatch):
    for version in ("2.9.10", "2.10.27"):
        (tmp_path / version).mkdir()
        fake_server(tmp_path / version, monkeypatch, version)
    monkeypatch.delenv("NATS_SERVER")
    monkeypatch.setenv("PATH", str(tmp_path / "2.9.10"))
    monkeypatch.setattr(binary, "_SBIN_FOLDERS", ())
    monkeypatch.setattr(sys, "executable", str(tmp_path / "2.10.27/python"))
    assert binary.find_nats_server() == str(tmp_path / "2.10.27/nats-server")

    (tmp_path / "2.10.27/nats-server").unlink()
    with pytest.raises(CommandError, match=r"is too old\. Install version 2\.10"):
        binary.find_nats_server()


@pytest.mark.slow
async def test_a_suspended_service_loses_its_share_of_requests_and_comes_back(tmp_path):
    (config := tmp_path / "turnstream.toml").write_text("[agents.default]\n")
    async with local_server(tmp_path) as url, caller(url, "paused") as api:

        async def has_no_responders():
            try:
                await api.request("agents", {}, 0.2)
            except nats.errors.Error as error:
                return isinstance(error, nats.errors.NoRespondersError)

        with ServiceProcess(url, "paused", config) as service:
            await api.ready()
            service.signal(signal.SIGSTOP)
            await until(has_no_responders, what="the server to drop the connection", timeout_s=30)
            service.signal(signal.SIGCONT)
            await api.ready()
            assert (await api.call(await api.create(), "prompt", message="Hello.", wait=True))["outcome"] == "completed"
