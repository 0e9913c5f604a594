import pytest

from tests.store import raw
from tests.store.rig import rigged
from tests.support.stack import Refused
from turnstream.store.lifecycle.rebuild import rebuild_catalog


async def test_two_namespaces_share_a_server_and_even_a_session_id_without_touching(rig, nats_url, namespace):
    session = await rig.session("one", key="ticket-1", requestId="r1")
    async with rigged(nats_url, f"{namespace}-log", archive_after_s=0.1) as other:
        with pytest.raises(Refused, match="not_found"):
            await other.state(session)
        assert await other.session("uno", key="ticket-1", requestId="r1") != session
        assert await other.import_(await rig.export(session)) == session
        await rig.feed(session)
        await rig.start()
        before = {name: await raw.messages(rig.nc, name) for name in await raw.streams(rig.nc, namespace)}

        await other.run(session, "dos")
        await other.archive(session)
        await other.api.call(session, "delete", wait=True)
        assert await rebuild_catalog(other.store, lambda _: None) == 1

    after = {name: await raw.messages(rig.nc, name) for name in await raw.streams(rig.nc, namespace)}
    assert {name: held for name, held in after.items() if not name.endswith("_FANOUT")} == {
        name: held for name, held in before.items() if not name.endswith("_FANOUT")
    }
    assert await rig.run(session, "two") == "Heard 3 messages."
