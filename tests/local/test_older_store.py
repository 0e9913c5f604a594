import tarfile

from tests.local.older_store.make import ARCHIVE, serving


async def test_a_store_that_nats_server_2_9_wrote_opens_and_its_sessions_and_readers_go_on(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = lambda member, _: member
        archive.extractall(tmp_path)

    async with serving(tmp_path) as client:
        talk, waiting = [await client.create_session(key=key) for key in ("talk", "waiting")]
        await talk.run("Third.")
        said = [message.text for message in await talk.messages() if message.role == "user"]
        assert said == ["First.", "Second.", "Third."]

        [approval] = (await waiting.get_state()).pending_approvals
        await waiting.approve(approval.approval_id, True)
        async with client.feed(durable="desk", types=["input_finished"]) as feed:
            unread = [await anext(aiter(feed)) for _ in range(3)]
        _, second, _ = [event.seq for event in await talk.events() if event.type == "input_finished"]
        assert (unread[0].key, unread[0].seq) == ("talk", second)
        assert any("refunded 7" in event.text for event in unread)
