"""The manual's Python passes a type checker, so that whoever copies it into a typed program gets no error."""

import re
import subprocess
import sys

import pytest

from tests.support.stack import ROOT

# A snippet may go on from the one before it, so a name can be undefined. Other libraries are slow to read.
SETTINGS = f"""
[mypy]
mypy_path = {ROOT / "services"}
cache_dir = {ROOT / ".mypy_cache" / "manual"}
check_untyped_defs = True
follow_imports = silent
disable_error_code = name-defined
[mypy-a2a.*,agents.*,langchain.*,langchain_core.*,langgraph.*,mcp.*,pydantic_ai.*,shop]
follow_imports = skip
ignore_missing_imports = True
"""
PROMISES = """
from typing import assert_type

from turnstream import Client, SyncClient
from turnstream.events import AnyLoggedEvent, InputFinished
from turnstream.messages import Message, UserMessage
from turnstream.replies import Accepted


async def read(client: Client, blocking: SyncClient, message: Message, reply: Accepted) -> None:
    assert_type(reply.seq, int)
    assert_type(await anext(aiter(client.feed(types=[InputFinished]))), InputFinished)
    assert_type(await anext(aiter(client.feed(types=["input_finished"]))), AnyLoggedEvent)
    assert_type(next(iter(blocking.feed(types=[InputFinished]))), InputFinished)
    if message.role == "user":
        assert_type(message, UserMessage)
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_snippet_passes_mypy(tmp_path):
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        text = page.read_text(encoding="utf-8")
        for number, snippet in enumerate(re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)):
            lines_above = "\n" * text.count("\n", 0, snippet.start(1))  # So that an error names the page's line.
            (tmp_path / f"{page.stem.replace('-', '_')}_{number}.py").write_text(lines_above + snippet[1], "utf-8")
    assert (tmp_path / "README_0.py").exists()
    (tmp_path / "promises.py").write_text(PROMISES)
    (tmp_path / "mypy.ini").write_text(SETTINGS)

    checked = subprocess.run([sys.executable, "-m", "mypy", "."], cwd=tmp_path, capture_output=True, text=True)

    assert checked.returncode == 0, checked.stdout + checked.stderr
