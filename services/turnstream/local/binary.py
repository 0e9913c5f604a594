"""Finds the system's nats-server."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from turnstream.protocol.errors import CommandError

OLDEST_VERSION = (2, 10, 0)
"""An older server cannot sync each write, so a power cut would lose what it has acknowledged."""

# Debian installs the server in an sbin folder, which is not on an ordinary user's PATH.
_SBIN_FOLDERS = ("/usr/local/sbin", "/usr/sbin", "/sbin")


def find_nats_server() -> str:
    """Return the path of $NATS_SERVER, or else of the first nats-server installed that is recent enough."""
    if named := os.environ.get("NATS_SERVER"):
        if not (found := shutil.which(named)):
            problem = "not a program"
        elif not _is_recent(found):
            problem = "not nats-server 2.10 or later"
        else:
            return os.path.abspath(found)
        raise CommandError("unavailable", f"$NATS_SERVER is {named}, which is {problem}. Correct it or unset it.")
    folders = [*os.get_exec_path(), str(Path(sys.executable).parent), *_SBIN_FOLDERS]
    installed = [found for folder in folders if (found := shutil.which("nats-server", path=folder))]
    if found := next(filter(_is_recent, installed), None):
        return os.path.abspath(found)
    problem = f"{installed[0]} is too old" if installed else "nats-server is not installed"
    raise CommandError(
        "unavailable",
        f"{problem}. Install version 2.10 or later with `scripts/setup`, `brew install nats-server`, `conda install -c "
        "conda-forge nats-server` or, from Debian 13, `apt install nats-server`. Or name a running one with --nats.",
    )


def _is_recent(binary: str) -> bool:
    printed = subprocess.run([binary, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30).stdout
    match = re.search(rb"nats-server: v(\d+)\.(\d+)\.(\d+)", printed)
    return bool(match and tuple(map(int, match.groups())) >= OLDEST_VERSION)
