"""Writes the local server's configuration, and the files that tell its users how to connect."""

import secrets
import shutil
import socket
from pathlib import Path
from urllib.parse import urlsplit

from turnstream.local.keeper import CONFIG_FILE, PID_FILE

URL_FILE = "url"
TOKEN_FILE = "token"

_HOST = "127.0.0.1"
_SHARE_OF_FREE_DISK = 0.8  # A server that fills the disk hangs; one that meets its own limit refuses cleanly.


def configure(folder: Path) -> None:
    """Prepare the next start. The token stays the same, and so does the port while it is free."""
    url_file = folder / URL_FILE
    previous = urlsplit(url_file.read_text().strip() if url_file.exists() else "")
    # Every user of this machine can reach the port, and a session may have a shell.
    token = previous.username or secrets.token_hex(24)
    port = _free_port(previous.port or 0)
    stored_bytes = sum(file.stat().st_size for file in folder.glob("jetstream/**/*.blk"))
    limit_bytes = stored_bytes + int(shutil.disk_usage(folder).free * _SHARE_OF_FREE_DISK)
    (folder / CONFIG_FILE).write_text(
        f"""# Written anew at each start. Paths are relative to this folder.
listen: "{_HOST}:{port}"
authorization {{ token: "{token}" }}
pid_file: "{PID_FILE}"
ports_file_dir: "."
# A suspended process is dropped after 6 s, and so stops getting a share of the requests.
ping_interval: "2s"
ping_max: 2
jetstream {{
  store_dir: "."
  max_file_store: {limit_bytes}
  sync_interval: always
}}
"""
    )
    (folder / TOKEN_FILE).write_text(f"{token}\n")
    url_file.write_text(f"nats://{token}@{_HOST}:{port}\n")


def _free_port(preferred: int) -> int:
    try:
        listener = socket.create_server((_HOST, preferred))
    except OSError:
        listener = socket.create_server((_HOST, 0))
    with listener:
        return int(listener.getsockname()[1])
