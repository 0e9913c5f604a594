"""The commands of docs/backups.md, as they are written."""

import asyncio
import re
import stat

import pytest

from tests.cli.support import Cli
from tests.docs.test_commands import shell
from tests.store.rig import rigged
from tests.support.nats import NatsServer
from tests.support.stack import ROOT

pytestmark = pytest.mark.slow


async def read(rig, count):
    async with asyncio.timeout(30), rig.client.feed(durable="audit") as feed:
        events = aiter(feed)
        return [((event := await anext(events)).seq, event.idempotency_key) for _ in range(count)]


async def test_the_procedure_takes_a_namespace_back_under_its_services(tmp_path, monkeypatch):
    back_up, restore, rehearse = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/backups.md").read_text(), re.DOTALL)

    with NatsServer(tmp_path / "nats") as server:
        monkeypatch.setenv("TURNSTREAM_NATS", server.url)
        async with rigged(server.url, "turnstream") as rig:
            session = await rig.session("one")
            head = len(await rig.feed(session))
            await read(rig, head)
            await rig.run(session, "two")
            backed_up = len(await rig.feed(session))
            await asyncio.to_thread(shell, back_up, tmp_path)
            await rig.run(session, "undone")
            before = await read(rig, len(await rig.feed(session)) - head)

            await asyncio.to_thread(shell, restore, tmp_path)

            assert (await rig.api.call(session, "prompt", message="three", wait=True))["text"] == "Heard 5 messages."
            after = await read(rig, len(await rig.events(session)) - head)
            assert [seq for seq, _ in after] == [seq for seq, _ in before]
            assert [one for one in after if one in before] == before[: backed_up - head]
            assert session in await asyncio.to_thread(shell, rehearse, tmp_path)
    assert stat.S_IMODE((tmp_path / "nightly.backup").stat().st_mode) == 0o600


def test_a_mistyped_namespace_gives_no_backup(tmp_path, nats_url, namespace):
    with Cli(tmp_path, "--nats", nats_url, "--namespace", namespace) as cli:
        assert "has no store here" in cli("backup", "nightly.backup", status=1).err
    assert not (tmp_path / "nightly.backup").exists()
