import pytest

from tests.cli.support import Cli
from tests.support.waiting import until


@pytest.mark.slow
async def test_an_export_verifies_and_imports_elsewhere_but_not_once_changed(cli, session, nats_url, namespace):
    head_hash = (await session.get_state()).hash
    cli("export", session.id, "-o", "log.jsonl")
    lines = (cli.folder / "log.jsonl").read_text().splitlines(keepends=True)
    (cli.folder / "windows.jsonl").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    (cli.folder / "edited.jsonl").write_text("".join(lines).replace("2 + 3", "2 + 4"))
    (cli.folder / "cut.jsonl").write_text("".join(lines[:-1]))

    verdicts = {session.id: 0, "windows.jsonl": 0, "edited.jsonl": 1, "cut.jsonl": 1}
    checks = {target: cli.start("verify", target, "--hash", head_hash, "--json") for target in verdicts}
    for target, status in verdicts.items():
        checks[target].finish(status)
    assert checks[session.id].json == checks["windows.jsonl"].json
    assert checks[session.id].json["hash"] == head_hash

    with Cli(cli.folder, "--nats", nats_url, "--namespace", namespace) as elsewhere:
        imported = elsewhere("import", "-", stdin="".join(lines)).out.strip()
        assert elsewhere("rebuild-catalog", "--json").json == {"sessions": 1}
        shown = elsewhere("show", imported, "--json").json
    assert shown["messages"][-1]["content"][0]["text"] == (await session.messages())[-1].text


def test_a_failed_export_leaves_the_old_file_alone(cli):
    (cli.folder / "log.jsonl").write_text("precious")
    cli("export", "nobody", "-o", "log.jsonl", status=1)
    assert (cli.folder / "log.jsonl").read_text() == "precious"
    assert not list(cli.folder.glob(".log.jsonl*"))


async def test_republish_puts_events_on_the_feed_again(cli, client, session):
    head = (await session.point()).seq
    feed, subject = client.nc.jetstream(), f"{client.namespace}.events.{session.id}.*"
    stream = f"{client.namespace.upper()}_EVENTS"

    async def copies():
        return sum(((await feed.stream_info(stream, subjects_filter=subject)).state.subjects or {}).values())

    async def feed_is_complete():
        return await copies() == head

    await until(feed_is_complete, what="the feed")
    await feed.purge_stream(stream, subject=subject)
    assert cli("republish", session.id, "--after", "2", "--json").json["seq"] == head
    assert await copies() == head - 2
