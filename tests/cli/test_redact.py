import uuid


async def test_it_reads_the_text_from_standard_input_and_verify_names_the_commits(cli, client):
    tenant = uuid.uuid4().hex
    ours = [await client.create_session(tenant=tenant) for _ in range(2)]
    other = await client.create_session()
    for session in (*ours, other):
        await session.run("My card is 4111 1111.")
    kept_hash = (await ours[0].get_state()).hash

    said = cli("redact", "--tenant", tenant, "--actor", "dana", stdin="\ufeff4111 1111\r\n").out

    assert [line.split()[0] for line in said.splitlines()] == [session.id for session in ours]
    texts = [(await session.messages())[0].text for session in (*ours, other)]
    assert texts == ["My card is [redacted].", "My card is [redacted].", "My card is 4111 1111."]
    vouched = [commit.number for commit in (await ours[0].events())[-1].commits]
    assert cli("verify", ours[0].id, "--hash", kept_hash, "--json").json["redacted"] == vouched
    assert "Nothing was found" in cli("redact", ours[0].id, stdin="4111 1111").out


def test_it_touches_no_session_unless_it_is_told_which(cli):
    assert "--all" in cli("redact", stdin="4111 1111", status=1).err
    assert "empty filter" in cli("redact", "--search", "", stdin="4111 1111", status=1).err


async def test_verify_tells_a_second_rewrite_of_a_commit_from_one_that_the_kept_hash_covers(cli, client):
    session = await client.create_session(name="Ann owes Bob")
    await session.redact("Ann")
    kept_hash = (await session.get_state()).hash
    before = cli("verify", session.id, "--hash", kept_hash, "--json").json

    await session.redact("owes", replacement="has paid")

    after = cli("verify", session.id, "--hash", kept_hash, "--json").json
    assert "redactedSinceHash" not in before
    assert before["redacted"] == after["redacted"] == after["redactedSinceHash"] == [1]


async def test_it_names_the_session_whose_identifier_keeps_the_text(cli, client):
    tenant = uuid.uuid4().hex
    session = await client.create_session(tenant=tenant, key="jo@example.com")
    await client.create_session(tenant=tenant)

    done = cli("redact", "--tenant", tenant, "--json", stdin="jo@example.com").json

    assert (done["kept"], done["keptIn"]) == (["key"], {session.id: ["key"]})
