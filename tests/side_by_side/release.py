"""The release, taken from git history."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gateway.support import SECRET
from tests.support.stack import ROOT

COMMIT = "fae01c812d05310bc3476cd44705b9ad20ab29fa"


class Release:
    """The release is pure Python, so its unpacked source is its build. It runs on the checkout's libraries."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.package = self.folder / "services" / "turnstream"

    def build(self):
        git = ["git", "-C", ROOT]
        if subprocess.run([*git, "cat-file", "-e", COMMIT], capture_output=True).returncode:
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up(f"The release {COMMIT[:7]} is not in this copy's git history. Run `git fetch --unshallow`.")
        archive = subprocess.check_output([*git, "archive", COMMIT, "services", "schemas"])
        subprocess.run(["tar", "-x", "-C", self.folder], input=archive, check=True)
        return self

    def python(self, *arguments, **popen_options):
        """Start Python with the release as its `turnstream`."""
        search_path = os.pathsep.join(map(str, (self.package.parent, ROOT)))
        env = os.environ | {
            "PYTHONPATH": search_path,
            "SIDE_BY_SIDE_VERSION": "release",
            "TURNSTREAM_HTTP_TOKEN": SECRET,
        }
        return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, cwd=self.folder, **popen_options)
