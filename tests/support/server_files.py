"""Looking into the files of a server that is running, and that may remove some meanwhile."""

import os
from contextlib import suppress


def blocks_with(folder, text):
    while True:
        with suppress(FileNotFoundError):
            return [path for path in folder.rglob("*.blk") if text.encode() in path.read_bytes()]


def has_dropped_logs(folder):
    """The server hides a dropped stream's folder, and removes it later."""
    return any(name.startswith(".") and "LOG" in name for _, names, _ in os.walk(folder) for name in names)
