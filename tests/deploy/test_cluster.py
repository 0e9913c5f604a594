import asyncio
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import pytest

import turnstream
from tests.deploy.support import DEPLOY, SECRETS
from tests.support.pages import snippets
from tests.support.waiting import until
from turnstream import CommandError, NatsOptions
from turnstream.protocol.commands import READ_ONLY_COMMANDS, ROOT_COMMANDS, SESSION_COMMANDS

pytestmark = pytest.mark.slow


@asynccontextmanager
async def as_role(deployment, role, node=0, **options):
    password = SECRETS[f"{role.upper()}_PASSWORD"]
    options = NatsOptions(user=role, password=password, ca=deployment.ca, **options)
    async with turnstream.connect(deployment.nodes[node].url, options=options) as client:
        yield client


async def round_trip(nc):
    await asyncio.sleep(0)  # nats-py's ping overtakes what it has not yet written.
    await nc.flush()


async def refused(nc, action, subject):
    earlier = nc.last_error
    await getattr(nc, action)(subject)
    await round_trip(nc)
    return nc.last_error is not earlier and "permissions violation" in str(nc.last_error)


async def overhear(nc, subject):
    heard = []

    async def keep(message):
        heard.append(message.subject)

    await nc.subscribe(subject, cb=keep)
    await round_trip(nc)
    return heard


def run(deployment, *arguments, **env):
    env = os.environ | deployment.env | env
    done = subprocess.run([sys.executable, *arguments], cwd=DEPLOY, env=env, capture_output=True, timeout=60)
    assert done.returncode == 0, done
    return done.stdout


@pytest.fixture(scope="module")
def audit_consumer(deployment):
    run(deployment, "-c", *snippets("docs/roles.md", "python"))


async def test_a_prompt_at_the_gateway_is_answered_and_no_log_holds_a_secret(deployment):
    async with httpx.AsyncClient(base_url=f"http://{deployment.addresses['fanout']}", trust_env=False) as web:
        assert (await web.post("/v1/sessions", json={})).status_code == 401
        web.headers["Authorization"], web.timeout = f"Bearer {SECRETS['HTTP_TOKEN']}", 60
        session = (await web.post("/v1/sessions", json={})).json()["sessionId"]
        reply = await web.post(f"/v1/sessions/{session}/prompt", json={"message": "hello", "wait": True})
        assert reply.json()["outcome"] == "completed"
        await web.get(f"/v1/sessions/none/events?token={SECRETS['HTTP_TOKEN']}")
        assert "turnstream_jetstream_up 1.0" in (await web.get("/metrics")).text

    logs = "".join(log.read_text() for log in deployment.folder.glob("*.log"))
    assert logs.count("Serving") >= 4 and not any(secret in logs for secret in SECRETS.values())


def test_the_doctor_finds_nothing_wrong(deployment):
    printed = run(deployment, "-m", "turnstream", "doctor", "--json", "--monitor", deployment.nodes[0].monitor)
    statuses = {finding["check"]: finding["status"] for finding in json.loads(printed)["checks"]}
    assert {statuses[check] for check in ("server", "fsync", "max_file_store", "services", "agent default")} == {"ok"}


def test_the_doctor_says_what_an_auditor_may_not_see(deployment):
    auditor = {"TURNSTREAM_NATS_USER": "auditor", "TURNSTREAM_NATS_PASSWORD": SECRETS["AUDITOR_PASSWORD"]}
    printed = run(deployment, "-m", "turnstream", "doctor", "--json", **auditor)
    statuses = {finding["check"]: finding["status"] for finding in json.loads(printed)["checks"]}
    assert [statuses[check] for check in ("jetstream", "services", "agent default")] == ["unknown", "unknown", "ok"]


async def test_nobody_connects_without_a_role(deployment):
    with pytest.raises(CommandError, match="refused the credentials"):
        await turnstream.connect(deployment.nodes[0].url, options=NatsOptions(ca=deployment.ca))


async def test_a_client_has_its_session_and_nothing_else(deployment):
    async with as_role(deployment, "service") as service:
        own, other = await service.create_session(), await service.create_session()
        deployment.confine_client_to(own.id)
        async with as_role(deployment, "client", inbox_prefix=f"_CLIENT.{own.id}") as client:
            session = await client.open_session(own.id)
            assert "message_update" in [event.type async for event in session.stream("hello")]

            denied = ("bash", "delete", "fork", "redact", "republish", "set_metadata")
            beyond = [f"turnstream.api.{own.id}.{command}" for command in denied]
            beyond += [f"turnstream.api.{other.id}.get_state", "turnstream.api.list", "turnstream.api.create"]
            for subject in [*beyond, f"turnstream.events.{own.id}.agent_end", "$JS.API.INFO", "_INBOX.x"]:
                assert await refused(client.nc, "publish", subject), subject
            for subject in (">", "_INBOX.>", "_CLIENT.>", "turnstream.live.*.*", f"turnstream.live.{other.id}.*"):
                assert await refused(client.nc, "subscribe", subject), subject
            assert await refused(service.nc, "subscribe", f"_CLIENT.{own.id}.>")

            target = f"turnstream.api.{other.id}.close"
            heard, asked = await overhear(service.nc, target), f"turnstream.api.{own.id}.get_state"
            await client.nc.publish(asked, reply=target)
            await client.nc.publish(asked, headers={"Nats-Trace-Dest": target})
            await session.run("A whole run, so that any reply has come by its end.")
            await round_trip(service.nc)
            assert heard == []


async def test_an_auditor_reads_sessions_and_the_feed(deployment, audit_consumer):
    async with as_role(deployment, "service") as service, as_role(deployment, "auditor", node=1) as auditor:
        session = await service.create_session()
        await session.run("hello")

        assert await (await auditor.open_session(session.id)).events() == await session.events()
        assert session.id in [info["sessionId"] for info in (await auditor.request("list"))["sessions"]]
        async with asyncio.timeout(30), auditor.feed(durable="audit") as feed:
            async for event in feed:
                if event.session_id == session.id and event.type == "agent_settled":
                    break

        async def acknowledged():
            consumer = await service.nc.jetstream().consumer_info("TURNSTREAM_EVENTS", "audit")
            return consumer.ack_floor.stream_seq

        await until(acknowledged)


async def test_an_auditor_can_rehearse(deployment):
    async with as_role(deployment, "service") as service:
        await (await service.create_session(tenant="rehearsed")).run("hello")
    (config := deployment.folder / "new.toml").write_text("[agents.default]\nsubagents = ['elsewhere']\n")
    auditor = {"TURNSTREAM_NATS_USER": "auditor", "TURNSTREAM_NATS_PASSWORD": SECRETS["AUDITOR_PASSWORD"]}
    command = ["-m", "turnstream", "rehearse", "--json", "--config", str(config), "--tenant", "rehearsed"]

    report = json.loads(run(deployment, *command, **auditor))

    assert (report["answers"], report["same"]) == (1, 1)


async def test_an_auditor_may_send_the_read_only_commands_and_no_other(deployment):
    subjects = {name: f"turnstream.api.{name}" for name in ROOT_COMMANDS}
    subjects |= {name: f"turnstream.api.some-session.{name}" for name in SESSION_COMMANDS}
    async with as_role(deployment, "auditor") as auditor:
        allowed = {name for name, subject in subjects.items() if not await refused(auditor.nc, "publish", subject)}
        assert allowed == READ_ONLY_COMMANDS
        for name in allowed:
            assert json.loads((await auditor.nc.request(subjects[name], timeout=10)).data)
        for call in ("CONSUMER.CREATE", "CONSUMER.DURABLE.CREATE", "CONSUMER.DELETE", "STREAM.PURGE"):
            assert await refused(auditor.nc, "publish", f"$JS.API.{call}.TURNSTREAM_EVENTS.audit")


async def test_an_auditor_hears_no_ones_replies_and_its_own_cannot_be_steered_into_a_stream(deployment, audit_consumer):
    async with as_role(deployment, "service") as service, as_role(deployment, "auditor") as auditor:
        inboxes = await overhear(auditor.nc, "_INBOX.>")
        session = await service.create_session()
        await round_trip(auditor.nc)
        assert inboxes == []

        target = "turnstream.events.forged.agent_end"
        landed, at_home = await overhear(service.nc, target), await overhear(auditor.nc, target)
        for subject in (
            f"turnstream.api.{session.id}.get_state",
            "$JS.API.CONSUMER.INFO.TURNSTREAM_EVENTS.audit",
            "$JS.API.CONSUMER.MSG.NEXT.TURNSTREAM_EVENTS.audit",
        ):
            await auditor.nc.publish(subject, reply=target)
        await until(lambda: len(at_home) == 3)
        await round_trip(service.nc)
        assert landed == []
        stream = await service.nc.jetstream().stream_info("TURNSTREAM_EVENTS", subjects_filter=target)
        assert not stream.state.subjects
