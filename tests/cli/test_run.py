import base64
import signal
import subprocess

from tests.cli.support import COMMAND, PATIENCE_S, call


def test_a_first_run_needs_no_set_up_and_its_session_goes_on_later(alone):
    first = alone("run", "--json", "What is 2 + 3?").json
    assert (first["outcome"], first["text"][-1]) == ("completed", "5")

    events = alone("run", "--session", first["sessionId"], "--events", "What is 4 + 4?").out.splitlines()
    assert int(events[0].split()[0]) > first["seq"]
    assert [line.split(None, 2)[1:] for line in events if "tool_execution" in line] == [
        ["tool_execution_start", "add(a=4, b=4)"],
        ["tool_execution_end", "8"],
    ]
    assert any("message_update" in line and line.endswith("returned: 8") for line in events)


def test_a_pipe_gets_the_answer_alone_and_no_terminal_escape(cli):
    run = cli("run", "-", stdin="\ufeff" + call("echo", text="\x1b]0;title\x07\x9b2J"))
    assert run.out == "[demo: not a language model] The echo tool returned: \\u001b]0;title\\u0007\\u009b2J\n"
    assert run.err == ""


def test_an_image_goes_with_the_prompt_and_events_are_as_on_the_wire(cli):
    (cli.folder / "photo.PNG").write_bytes(picture := b"\x89PNG\r\n\x1a\n")
    events = cli("run", "Look.", "--image", "photo.PNG", "--events", "--json").json_lines
    assert events[0]["message"]["content"][1] == {
        "type": "image",
        "data": base64.b64encode(picture).decode(),
        "mimeType": "image/png",
    }
    assert {"message" in event for event in events if event["type"] == "message_update"} == {False}
    assert events[-1]["type"] == "agent_settled"


async def test_ctrl_c_aborts_the_run(cli, session):
    run = cli.start("run", "--session", session.id, "--events", call("hold", until=cli.folder / "never"))
    run.wait_for("tool_execution_start").popen.send_signal(signal.SIGINT)
    run.finish(130)
    assert (await session.events())[-1].aborted


async def test_a_run_that_another_client_aborts_fails(cli, session):
    run = cli.start("run", "--session", session.id, call("refund", order=1))
    run.wait_for(f"turnstream approvals {session.id} --allow")
    await session.abort()
    assert run.finish(1).out == ""


async def test_a_closed_pipe_is_quiet(cli, session):
    command = [*COMMAND, "tail", session.id, *cli.where]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=cli.folder) as tail:
        tail.stdout.close()
        assert tail.wait(PATIENCE_S) == 128 + signal.SIGPIPE
        assert tail.stderr.read() == b""
