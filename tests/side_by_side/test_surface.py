"""Every public name, signature, flag, subject and route of the release is still there, unless the changelog says so."""

import json
import subprocess

import httpx
import pytest

import turnstream
from tests.side_by_side.agents import agent
from tests.side_by_side.surface import broken_promises, describe
from tests.support.stack import ROOT, caller
from turnstream.agents import Config
from turnstream.cli.parser import COMMANDS
from turnstream.runtime import running

pytestmark = pytest.mark.slow

BREAKS = {
    "gone: turnstream.Storage has the default 1 for replicas": "A new namespace on a cluster has 3 replicas",
}
"""Each promise that is broken on purpose, with words of its upgrade step in the changelog."""


@pytest.fixture(scope="module")
def released(release):
    with release.python("-m", "tests.side_by_side.surface", stdout=subprocess.PIPE) as process:
        return json.load(process.stdout)


def test_the_checkout_breaks_only_the_promises_that_the_changelog_lists(released):
    steps = (ROOT / "CHANGELOG.md").read_text().split("### What you must change")[1].split("\n#")[0]

    assert set(broken_promises(released, describe())) == set(BREAKS)
    assert [words for words in BREAKS.values() if words not in " ".join(steps.split())] == []


def test_a_planted_break_of_each_kind_is_named(released, monkeypatch):
    async def approve(self, approval_id, verdict, *, actor, reason=""): ...

    monkeypatch.setattr(turnstream.Session, "approve", approve)
    monkeypatch.delattr(turnstream.Client, "feed")
    monkeypatch.delitem(COMMANDS, "verify")
    checkout = describe()
    checkout["choices"]["the JSON SessionInfo.status"].append("waiting")

    broken = broken_promises(released, checkout)

    assert {
        "gone: turnstream.Session.approve takes allow by keyword",
        "gone: turnstream.Session.approve has the default None for reason",
        "turnstream.Session.approve now needs actor",
        "gone: turnstream.Client.feed",
        "gone: turnstream verify takes --json",
    } <= set(broken)
    assert any(line.startswith("the JSON SessionInfo.status has other values") for line in broken)


def offered(released, prefix):
    found = [offer.removeprefix(prefix) for offer in released["offers"] if offer.startswith(prefix)]
    assert len(found) > 30
    return [offer for offer in found if " takes " not in offer]


async def test_every_released_subject_and_route_is_answered(released, nats_url, namespace):
    """A field that no command has gets `invalid_request` from the command itself, and changes nothing."""
    async with (
        caller(nats_url, namespace) as api,
        running(Config.of([agent()]), api.nc, namespace=namespace, http="127.0.0.1:0") as services,
        httpx.AsyncClient(base_url=f"http://{services.http}", trust_env=False) as http,
    ):
        session, wrong = await api.create(), {"noSuchField": 1}
        for subject in offered(released, "the subject turnstream.api."):
            reply = await api.nc.request(
                f"{namespace}.api.{subject.format(sessionId=session)}", b'{"noSuchField":1}', 30
            )
            assert "noSuchField" in json.loads(reply.data)["error"]["message"], subject
        no_route = (await http.get("/v1/no/such/route")).json()["error"]["message"]
        for method, path in map(str.split, offered(released, "the route ")):
            fields = {"params": wrong} if method == "GET" else {"json": wrong}
            url = path.format(id=session, agent="default", tenant="acme", chat="c", task="t")
            answer = await http.request(method, url, **fields)
            if path.startswith("/v1/sessions"):
                assert answer.json()["error"]["code"] == "invalid_request", path
            else:  # Each of these has its own way to refuse.
                assert answer.status_code < 500 and answer.status_code != 405, path
                assert no_route not in answer.text and "no such operation" not in answer.text, path
        for path in ("/", "/healthz", "/readyz", "/metrics"):
            assert (await http.get(path)).status_code == 200
