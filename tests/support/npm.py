"""The npm packages of a folder, for the tests that need Node."""

import json
import shutil
import subprocess

import pytest


def install(folder, needed_by):
    """Install what the folder's package.json pins, unless it is there. Skips the test where there is no Node."""
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip(f"{needed_by} need node and npm on PATH.")
    stamp, wanted = folder / "node_modules" / ".installed", json.loads((folder / "package.json").read_bytes())
    if not stamp.exists() or json.loads(stamp.read_bytes()) != wanted:
        command = ["npm", "install", "--prefer-offline", "--no-audit", "--no-fund", "--loglevel=error"]
        subprocess.run(command, cwd=folder, check=True, timeout=100)
        stamp.write_text(json.dumps(wanted))
