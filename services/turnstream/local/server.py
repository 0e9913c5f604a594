"""A user's side of the local server: join it, starting it if need be, and leave. `keeper` explains the locks."""

import asyncio
import fcntl
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from io import FileIO
from pathlib import Path

import platformdirs

from turnstream.local import keeper
from turnstream.local.binary import find_nats_server
from turnstream.local.config import URL_FILE, configure
from turnstream.protocol.errors import CommandError

START_TIMEOUT_S = 180  # A server with thousands of streams needs most of a minute.
_POLL_INTERVAL_S = 0.01


def server_folder(data: Path | None) -> Path:
    """Where the server's store, log and token are: a private folder inside `data`."""
    return (data or platformdirs.user_data_path("turnstream")).expanduser().absolute() / "nats"


@asynccontextmanager
async def local_server(data: Path | None = None) -> AsyncIterator[str]:
    """Use the nats-server that stores under `data` (default: the user's data folder), and give its URL.

    The URL holds the server's token. The first user starts the server, and it stops when the last one leaves or dies.
    """
    folder = server_folder(data)
    with _explaining_failure(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        users = keeper.open_lock(folder / keeper.USERS_LOCK)
    try:
        with _explaining_failure(folder):
            url = await asyncio.wait_for(_join(folder, users), START_TIMEOUT_S)
        yield url
    finally:
        with users:
            fcntl.flock(users, fcntl.LOCK_UN)  # Closing alone would not do if this process has forked.
        with suppress(FileNotFoundError, TimeoutError):  # The keeper stops the server whether or not we wait.
            await asyncio.wait_for(_wait_for_shutdown(folder), 2 * keeper.STOP_TIMEOUT_S)


@contextmanager
def _explaining_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise _did_not_start(folder, f"it was not ready after {START_TIMEOUT_S} s") from None
    except (OSError, subprocess.SubprocessError) as error:
        raise CommandError("unavailable", f"Cannot run nats-server in {folder}: {error}.") from None


async def _join(folder: Path, users: FileIO) -> str:
    while not keeper.try_lock(users, fcntl.LOCK_SH):
        await asyncio.sleep(_POLL_INTERVAL_S)
    started = await asyncio.to_thread(_start_keeper_if_none, folder)
    while not keeper.server_is_ready(folder):
        await asyncio.sleep(_POLL_INTERVAL_S)
        if not started:
            started = await asyncio.to_thread(_start_keeper_if_none, folder)
        elif not _keeper_is_alive(folder):
            last_line = (folder / keeper.LOG_FILE).read_text(errors="replace").strip().rpartition("\n")[2]
            raise _did_not_start(folder, last_line)
    return (folder / URL_FILE).read_text().strip()


async def _wait_for_shutdown(folder: Path) -> None:
    """Unless others use the server, wait until it is gone, so that the folder can be moved or deleted at once."""
    users = folder / keeper.USERS_LOCK
    while keeper.server_is_alive(folder) or _keeper_is_alive(folder):
        if not keeper.can_lock(users, fcntl.LOCK_EX) and keeper.can_lock(users, fcntl.LOCK_SH):
            return
        if keeper.server_is_alive(folder) and not _keeper_is_alive(folder):
            await asyncio.to_thread(_start_keeper_if_none, folder)
        await asyncio.sleep(_POLL_INTERVAL_S)


def _keeper_is_alive(folder: Path) -> bool:
    return not keeper.can_lock(folder / keeper.KEEPER_LOCK, fcntl.LOCK_SH)


def _start_keeper_if_none(folder: Path) -> bool:
    with keeper.open_lock(folder / keeper.KEEPER_LOCK) as lock:
        if not keeper.try_lock(lock, fcntl.LOCK_EX):
            return False
        binary = find_nats_server()
        if not keeper.server_is_alive(folder):
            configure(folder)
            (folder / keeper.LOG_FILE).write_bytes(b"")
        with (folder / keeper.LOG_FILE).open("ab") as log:
            subprocess.run(
                [sys.executable, "-I", "-S", keeper.__file__, folder, binary],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=folder,
                pass_fds=[lock.fileno()],
                start_new_session=True,  # Ctrl-C must not reach the server while the services still drain.
                check=True,
            )
        return True


def _did_not_start(folder: Path, reason: str) -> CommandError:
    return CommandError("unavailable", f"nats-server did not start: {reason}. See {folder / keeper.LOG_FILE}.")
