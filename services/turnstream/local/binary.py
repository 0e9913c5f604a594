"""Finds the system's nats-server."""

import os
import shutil
import sys
from pathlib import Path

from turnstream.protocol.errors import CommandError

# Debian installs the server in an sbin folder, which is not on an ordinary user's PATH.
_SBIN_FOLDERS = ("/usr/local/sbin", "/usr/sbin", "/sbin")


def find_nats_server() -> str:
    """Return the path of $NATS_SERVER, or else of the first nats-server installed."""
    if named := os.environ.get("NATS_SERVER"):
        if found := shutil.which(named):
            return os.path.abspath(found)
        raise CommandError("unavailable", f"$NATS_SERVER is {named}, which is not a program. Correct it or unset it.")
    folders = [*os.get_exec_path(), str(Path(sys.executable).parent), *_SBIN_FOLDERS]
    if found := shutil.which("nats-server", path=os.pathsep.join(folders)):
        return os.path.abspath(found)
    raise CommandError(
        "unavailable",
        "nats-server is not installed. Install it with `apt install nats-server`, `brew install nats-server` "
        "or `conda install -c conda-forge nats-server`, or name a running one with --nats.",
    )
