import os
import pty
import select
import subprocess
import time

import pytest

from tests.cli.support import COMMAND, PATIENCE_S, call
from tests.support.waiting import until
from turnstream.cli.commands.chat_input import _wrap

CTRL_C, CTRL_D = "\x03", "\x04"


class Terminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor
        self._unread = b""

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def expect(self, text):
        """Read up to the next appearance of this text."""
        deadline = time.monotonic() + PATIENCE_S
        while text.encode() not in self._unread:
            ready, _, _ = select.select([self._descriptor], [], [], max(0, deadline - time.monotonic()))
            assert ready, f"No {text!r} in {self._unread!r}"
            self._unread += os.read(self._descriptor, 65536)
        self._unread = self._unread.partition(text.encode())[2]


@pytest.fixture
def chat_in_a_terminal(cli, session):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "COLUMNS": "200"}
    command = [*COMMAND, "chat", "--session", session.id, *cli.where]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=cli.folder, env=env) as process:
        yield Terminal(ours), process
        process.kill()
    os.close(ours)
    os.close(theirs)


async def test_at_the_prompt_typing_steers_and_ctrl_c_aborts(cli, session, chat_in_a_terminal):
    async def is_steered():
        return (await session.get_state()).steering == ["What is 20 + 22?"]

    terminal, process = chat_in_a_terminal
    terminal.expect("The add tool returned: 5")  # The reopened session's history.
    terminal.expect("\x1b[?2004h")  # The prompt has the keyboard.

    terminal.type(call("hold", until=cli.folder / "go") + "\r")
    terminal.expect("→ hold")
    terminal.type("What is 20 + 22?\r")
    await until(is_steered, what="the steer")
    (cli.folder / "go").touch()
    terminal.expect("returned: 42")

    terminal.type(call("hold", until=cli.folder / "never") + "\r")
    terminal.expect("→ hold")
    terminal.expect("steer>")
    terminal.type(CTRL_C)
    terminal.expect("[Aborted.]")
    terminal.expect(">")

    terminal.type(CTRL_D)
    terminal.expect(f"--session {session.id}")
    assert process.wait(PATIENCE_S) == 0


def test_piped_lines_run_commands_and_answer_approvals_in_turn(cli):
    script = ["/greet Ann", "", "!echo $((6 * 7)); exit 3", call("refund", order=7), "y", "/quit", "never sent"]
    lines = cli("chat", stdin="\ufeff" + "\r\n".join(script)).out.splitlines()
    assert [line for line in lines if not line.startswith("[Approved")] == [
        "> /greet Ann",
        "Good day, Ann.",
        "> !echo $((6 * 7)); exit 3",
        "42",
        "[Exit status 3.]",
        '> call refund {"order": 7}',
        "→ refund(order=7)",
        'Approval needed: refund {"order": 7}',
        "allow? [y/n] y",
        "← refunded 7",
        "[demo: not a language model] The refund tool returned: refunded 7",
    ]


def test_only_a_plain_yes_approves_and_a_refused_line_does_not_end_the_chat(cli):
    chat = cli("chat", stdin=f"/dance\n{call('refund', order=8)}\nyes but only half\nn too dear\n", status=1)
    assert "dance" in chat.err
    assert "Answer y" in chat.err
    assert "refunded" not in chat.out
    assert "too dear" in chat.out.splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "rows"),
    [
        ("one two three", ["one two ", "three"]),
        ("x" * 9, ["x" * 8, "x"]),
        ("日本語の文章", ["日本語の", "文章"]),
        ("", [""]),
    ],
)
def test_a_streamed_line_is_wrapped_without_losing_a_character(line, rows):
    assert _wrap(line, 8) == rows
