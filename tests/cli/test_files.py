import random
import shlex
import socket

import pytest

from tests.cli.support import Cli, call
from tests.docs.test_commands import shell
from tests.support.pages import snippets

CONFIG = '[agents.default]\nmodel = "demo"\nworkspace = true\n'
NAME = "it's $(Q3) отчёт.txt"


@pytest.fixture(scope="module")
def cli(tmp_path_factory, nats_url):
    folder = tmp_path_factory.mktemp("files")
    (folder / "turnstream.toml").write_text(CONFIG)
    with Cli(folder, "--nats", nats_url, "--namespace", f"files-{random.getrandbits(48):x}") as cli:
        cli.start("serve").wait_for("Serving")
        yield cli


@pytest.mark.slow
def test_a_file_is_put_listed_fetched_and_deleted(cli):
    session, source = cli("run", "--json", "Hi.").json["sessionId"], cli.folder / "data.bin"
    source.write_bytes(data := random.randbytes(2_500_000))

    assert "2,500,000 bytes to /uploads/data.bin" in cli("put-file", session, source).out
    cli("put-file", session, "-", "/notes/a.md", stdin="hello")
    assert "has no name" in cli("put-file", session, "-", status=1).err
    assert cli("files", session, "/notes").out.split()[3:] == ["5", "text/markdown", "/notes/a.md"]

    source.write_bytes(b"mine")
    assert "exists already" in cli("get-file", session, "/uploads/data.bin", status=1).err
    assert "no file" in cli("get-file", session, "/nothing", "-o", source, status=1).err
    assert source.read_bytes() == b"mine"
    cli("get-file", session, "/uploads/data.bin", "-o", source)
    assert source.read_bytes() == data

    seq = cli("files", session, "/notes", "--json").json["seq"]
    cli("delete-file", session, "/notes/a.md")
    assert cli("files", session, "--json").json["path"] == "/uploads/data.bin"
    assert cli("get-file", session, "/notes/a.md", "--seq", seq, "-o", "-").out == "hello"


@pytest.mark.slow
def test_run_and_chat_say_how_to_fetch_a_new_output(cli):
    ran = cli("run", call("write_file", path=f"/outputs/{NAME}", text="done"))

    cli(*shlex.split(ran.err.split("`")[1])[1:])

    assert (cli.folder / NAME).read_text() == "done"
    prompts = [call("write_file", path=path, text="x") for path in ("/outputs/b", "/private")]
    assert cli("chat", stdin="\n".join(prompts) + "\n").out.count("New output") == 1


@pytest.mark.slow
def test_the_manuals_commands_put_and_get_a_file(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    (tmp_path / "turnstream.toml").write_text(CONFIG)
    with Cli(tmp_path) as cli:
        cli.start("serve", "--http", address).wait_for("Serving")
        monkeypatch.setenv("SESSION", cli("run", "--json", "Hi.").json["sessionId"])

        printed = shell("\n".join(snippets("docs/files.md", "sh")).replace("127.0.0.1:8080", address), tmp_path)

    assert '"size":10}amount\n25\n' in printed and "text/csv  /uploads/sales.csv" in printed
    assert (tmp_path / "copy.csv").read_text() == "amount\n25\n"
