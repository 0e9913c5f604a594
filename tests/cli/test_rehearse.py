"""`turnstream rehearse`."""

import asyncio
import signal
import uuid

import pytest

from tests.cli.support import SHOP, Cli, call
from tests.support.model_server import ModelServer
from tests.support.waiting import until

pytestmark = pytest.mark.slow

HOSTILE = "<script>alert(1)</script>\x1b[2J"


@pytest.fixture
def tenant():
    return f"t{uuid.uuid4().hex[:8]}"


@pytest.fixture
async def server(tmp_path):
    """The model of `new.toml`, whose agent has lost the tool `refund`."""
    async with ModelServer() as server:
        model = server.config("openai-chat")
        (tmp_path / "new.toml").write_text(
            f'[models.new]\napi = "openai-chat"\nid = "new"\nbase_url = "{model.base_url}"\n'
            "price = { input = 1, output = 1 }\n"
            '[agents.default]\nmodel = "new"\n'
        )
        yield server


async def refund_asked(client, tenant, order):
    session = await client.create_session(tenant=tenant)
    await session.prompt(call("refund", order=order))

    async def pending():
        return (await client.request("get_state", {}, session.id)).get("pendingApprovals")

    return session, (await until(pending))[0]["approvalId"]


async def settled(client, session):
    async def events():
        return (await client.request("get_events", {"types": ["agent_settled"]}, session.id))["events"]

    await until(events)


async def test_an_unchanged_agent_passes_and_its_denied_call_comes_first(cli, client, tenant):
    session, approval = await refund_asked(client, tenant, 7)
    await session.approve(approval, allow=False, reason="Too much.")
    await settled(client, session)

    process = cli("rehearse", "--config", SHOP, "--tenant", tenant, "--twice", "--judge", "demo")

    assert "Making 4 model calls" in process.err
    assert process.out.startswith("Denied or corrected, and still called (1)")
    assert "[denied] Too much." in process.out and "2 the same, 0 changed, 0 skipped" in process.out


async def test_changes_and_broken_waits_fail_it_in_each_form_of_the_report(cli, client, tenant, server, tmp_path):
    waiting, open_approval = await refund_asked(client, tenant, 1)
    session, approval = await refund_asked(client, tenant, 2)
    await session.approve(approval, allow=True)
    await settled(client, session)
    server.script(*[{"text": HOSTILE}] * 4)
    command = ["rehearse", "--config", "new.toml", "--tenant", tenant, "--limit", 1]

    report = (await asyncio.to_thread(cli, *command, "--json", status=1)).json
    words = (await asyncio.to_thread(cli, *command, "--html", "r.html", "--inspector", "https://ops/", status=1)).out

    [change], [broken] = report["changed"], report["broken"]
    assert (report["answers"], report["same"], report["skipped"], report["cost"] > 0) == (2, 1, 0, True)
    assert (change["sessionId"], change["kind"], change["verdict"]) == (session.id, "tool", "approved")
    assert change["before"]["calls"] == [{"name": "refund", "arguments": {"order": 2}, "verdict": "approved"}]
    assert change["after"] == {"calls": [], "text": HOSTILE}
    assert (broken["sessionId"], broken["waitId"]) == (waiting.id, open_approval)
    assert words.index("Approved, and no longer called") < words.index("could not finish") and "\x1b" not in words
    page = (tmp_path / "r.html").read_text()
    assert f'href="https://ops/#session={session.id}&amp;seq={change["seq"]}"' in page
    assert "&lt;script&gt;" in page and "<script" not in page


async def test_exports_need_no_server(cli, session):
    cli("export", session.id, "-o", "one.jsonl")

    report = cli("rehearse", "--config", SHOP, "one.jsonl", "--json", "--nats", "").json

    assert (report["answers"], report["same"], report["cost"]) == (2, 2, None)


async def test_ctrl_c_reports_what_there_is(cli, session, server):
    await session.run("Hello.")
    server.script({"text": "Five."}, {"text": "Never ends.", "hold": "for ever"})

    process = cli.start("rehearse", "--config", "new.toml", "--search", session.id, "--json", "--html", "r.html")
    await until(lambda: len(server.requests) == 2)
    process.popen.send_signal(signal.SIGINT)
    report = (await asyncio.to_thread(process.finish, 130)).json

    assert (report["answers"], len(report["changed"]), report["skipped"]) == (3, 1, 2)
    assert report["skips"][0]["cause"] == "The rehearsal was interrupted."
    assert "interrupted" in (cli.folder / "r.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "--config"),
        (["--config", SHOP, "--tenant", "nobody"], "Nothing was compared"),
        (["--config", SHOP, "--max-cost", "nan"], "above 0"),
        (["--config", SHOP, "--html", "nowhere/r.html"], "no folder nowhere"),
    ],
)
def test_what_cannot_be_rehearsed_fails_with_its_cause(cli, arguments, said):
    process = cli("rehearse", *arguments, status=1)

    assert said in process.out + process.err


async def test_it_starts_no_service_on_a_deployment_that_has_none_running(server, tmp_path, nats_url, namespace):
    with Cli(tmp_path, "--nats", nats_url, "--namespace", namespace) as cli:
        refused = await asyncio.to_thread(cli, "rehearse", "--config", "new.toml", status=1)

    assert "No turnstream service answers" in refused.err
