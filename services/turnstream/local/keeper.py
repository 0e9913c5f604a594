"""The process that keeps a folder's nats-server running for exactly as long as the server has users.

All that the processes know of each other is three file locks, which the kernel releases however their holder dies:

- Each user shares USERS_LOCK. The keeper locks it exclusively to stop the server, so nobody joins meanwhile.
- The keeper holds KEEPER_LOCK. A user that can take it starts a keeper, and passes the lock to it.
- The server inherits STORE_LOCK. So a store is never opened twice, and a new keeper can adopt an orphaned server.

This file runs as a script and imports only the standard library, so that it starts quickly and stays small.
"""

import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path

USERS_LOCK = "users.lock"
KEEPER_LOCK = "keeper.lock"
STORE_LOCK = "store.lock"
CONFIG_FILE = "server.conf"
PID_FILE = "server.pid"
LOG_FILE = "server.log"
PORTS_FILES = "*.ports"  # The server writes one when it takes connections.

POLL_INTERVAL_S = 0.05
RESTART_DELAY_S = 0.5
STOP_TIMEOUT_S = 20


def open_lock(path: Path) -> FileIO:
    return FileIO(path, "a")


def try_lock(file: FileIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def can_lock(path: Path, mode: int) -> bool:
    with open_lock(path) as file:
        return try_lock(file, mode)


def server_is_alive(folder: Path) -> bool:
    return not can_lock(folder / STORE_LOCK, fcntl.LOCK_SH)


def server_is_ready(folder: Path) -> bool:
    return server_is_alive(folder) and any(folder.glob(PORTS_FILES))


def keep(folder: Path, binary: str) -> None:
    server = None
    with open_lock(folder / USERS_LOCK) as users:
        while not try_lock(users, fcntl.LOCK_EX):
            if server is None:
                if not server_is_alive(folder):
                    server = _start(folder, binary)
            elif server.poll() is not None:
                if not any(folder.glob(PORTS_FILES)):
                    return  # It could not start. Its users find the keeper gone, and read the log.
                server = None
                time.sleep(RESTART_DELAY_S)
            time.sleep(POLL_INTERVAL_S)
        if server is None:
            _stop_orphan(folder)
        else:
            _stop(server)


def _start(folder: Path, binary: str) -> "subprocess.Popen[bytes]":
    for stale in [*folder.glob(PORTS_FILES), folder / PID_FILE]:
        stale.unlink(missing_ok=True)
    with open_lock(folder / STORE_LOCK) as store:
        fcntl.flock(store, fcntl.LOCK_EX)
        return subprocess.Popen([binary, "--config", folder / CONFIG_FILE], cwd=folder, pass_fds=[store.fileno()])


def _stop(server: "subprocess.Popen[bytes]") -> None:
    server.send_signal(signal.SIGINT)
    try:
        server.wait(STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()


def _stop_orphan(folder: Path) -> None:
    deadline = time.monotonic() + STOP_TIMEOUT_S
    # While the store is locked the server lives, so its process id cannot have gone to another program.
    while server_is_alive(folder) and time.monotonic() < deadline + STOP_TIMEOUT_S:
        with suppress(FileNotFoundError, ValueError, ProcessLookupError):  # It is just starting, or just gone.
            pid = int((folder / PID_FILE).read_text())
            os.kill(pid, signal.SIGINT if time.monotonic() < deadline else signal.SIGKILL)
        time.sleep(POLL_INTERVAL_S)


if __name__ == "__main__" and os.fork() == 0:  # Detach, since the keeper may outlive the user that starts it.
    keep(Path(sys.argv[1]), sys.argv[2])
