"""The `turnstream` command as a real process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHOP = Path(__file__).parent / "shop/turnstream.toml"
COMMAND = [sys.executable, "-m", "turnstream"]
PATIENCE_S = 30


def call(tool, **args):
    """The prompt that makes the demo model call a tool."""
    return f"call {tool} {json.dumps(args, default=str)}"


class Process:
    """Its output goes to files, which can be read while it runs."""

    def __init__(self, arguments, folder, env):
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        with (self._folder / "out").open("wb") as out, (self._folder / "err").open("wb") as err:
            self.popen = subprocess.Popen(
                [*COMMAND, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                cwd=folder,
                env=os.environ | env,
                start_new_session=True,
            )

    @property
    def out(self):
        return (self._folder / "out").read_text()

    @property
    def err(self):
        return (self._folder / "err").read_text()

    @property
    def json_lines(self):
        return [json.loads(line) for line in self.out.split("\n")[:-1]]

    @property
    def json(self):
        [value] = self.json_lines
        return value

    def type(self, text):
        self.popen.stdin.write(text.encode())
        self.popen.stdin.flush()

    def wait_for(self, text):
        deadline = time.monotonic() + PATIENCE_S
        while True:
            ended = self.popen.poll() is not None
            if text in self.out + self.err:
                return self
            assert not ended and time.monotonic() < deadline, f"No {text!r} in:\n{self.out}\n{self.err}"
            time.sleep(0.01)

    def finish(self, status=0):
        self.popen.stdin.close()
        assert self.popen.wait(PATIENCE_S) == status, f"{self.out}\n{self.err}"
        assert "Traceback" not in self.err
        return self


class Cli:
    """Runs commands in one folder, each with the same options for where to connect."""

    def __init__(self, folder, *where):
        self.folder, self.where = folder, where
        self._started = []

    def start(self, command, *arguments, env=None):
        self._started.append(Process([command, *self.where, *arguments], self.folder, env or {}))
        return self._started[-1]

    def __call__(self, *arguments, stdin="", status=0, env=None):
        process = self.start(*arguments, env=env)
        process.type(stdin)
        return process.finish(status)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.popen.kill()
            process.popen.wait()
            process.popen.stdin.close()
