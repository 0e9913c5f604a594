import json
import os
import socket
from argparse import ArgumentParser

import pytest

from tests.store import raw
from tests.store.rig import hub_and_leaf
from tests.support.model_server import ModelServer
from tests.support.nats import NatsServer, free_port
from tests.support.stack import ROOT, caller, replica
from turnstream import Agent
from turnstream.agents import Config
from turnstream.agents.definition.digest import definition_digest
from turnstream.cli.commands.doctor.command import declare_doctor
from turnstream.store.backup import unfinished

DEMO = Agent(name="default", model="demo")


@pytest.fixture
def doctor(capsys, tmp_path, monkeypatch, namespace):
    """Gives the exit status, and the findings by name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("turnstream.client.requests._FIRST_CONTACT_S", 0)
    monkeypatch.setattr("turnstream.cli.commands.doctor.processes._QUIET_S", 0.2)

    async def run(*flags, config=None, as_json=True):
        if config is not None:
            (tmp_path / "turnstream.toml").write_text(config)
        declare_doctor(parser := ArgumentParser())
        args = parser.parse_args([*flags, "--namespace", namespace, *["--json"] * as_json])
        status, printed = await args.handler(args), capsys.readouterr().out
        if not as_json:
            return status, printed
        findings = {finding["check"]: finding for finding in json.loads(printed)["checks"]}
        assert all(finding["status"] == "ok" or finding["remedy"] for finding in findings.values())
        return status, findings

    return run


def failed(findings):
    return {check for check, finding in findings.items() if finding["status"] == "failed"}


async def test_a_sound_setup_passes_and_what_a_client_cannot_see_is_not_called_ok(doctor, nats_url, namespace):
    async with replica(nats_url, namespace, DEMO):
        status, findings = await doctor("--nats", nats_url, config="[agents.default]\n")

    assert status == 0
    assert {findings[check]["status"] for check in ("server", "replicas", "services", "format", "agent default")} == {
        "ok"
    }
    assert findings["fsync"]["status"] == findings["pings"]["status"] == "unknown"
    assert findings["max_file_store"]["status"] == "unknown"


async def test_a_restore_that_has_not_finished_fails(doctor, nats_url, namespace):
    async with replica(nats_url, namespace, DEMO) as services, unfinished.until_done(services.store):
        status, findings = await doctor("--nats", nats_url)

    assert (status, failed(findings)) == (1, {"restore"})
    assert "--replace" in findings["restore"]["remedy"]


async def test_the_local_server_passes_with_its_settings_read(doctor, tmp_path):
    status, findings = await doctor("--data", str(tmp_path))

    assert (status, findings["max_file_store"]["status"]) == (0, "ok")
    assert findings["fsync"]["status"] == findings["pings"]["status"] == "ok"
    assert "no streams" in findings["replicas"]["detail"]


async def test_missing_services_workers_and_replicas_fail_by_name(doctor, nats_url, namespace):
    async with replica(nats_url, namespace, DEMO, only=["api", "compaction"]):
        status, findings = await doctor("--nats", nats_url, config="[agents.default]\n[storage]\nreplicas = 3\n")

    assert status == 1 and failed(findings) == {"server", "services", "agent default", "replicas"}
    assert findings["services"]["remedy"].endswith("turns,fanout`.")
    assert findings["format"]["status"] == "unknown"
    assert "--replicas 3" in findings["replicas"]["remedy"]


async def test_a_session_whose_stream_is_gone_is_named_with_a_remedy(doctor, nats_url, namespace):
    async with caller(nats_url, namespace) as api:
        async with replica(nats_url, namespace, DEMO):
            _, lost = [(await api.request("create", {}))["sessionId"] for _ in range(2)]
        [stream] = [name for name in await raw.streams(api.nc, namespace, "LOG_") if lost in name]
        await raw.api(api.nc, f"STREAM.DELETE.{stream}")
        async with replica(nats_url, namespace, DEMO):
            status, findings = await doctor("--nats", nats_url)

    assert status == 1 and failed(findings) == {"sessions", f"session {lost}"}
    assert findings["sessions"]["detail"] == "1 of 2 can be read."
    assert findings[f"session {lost}"]["remedy"].startswith("Fork it")


async def test_workers_that_define_one_agent_differently_are_named(doctor, nats_url, namespace):
    stricter = Agent(name="default", model="demo", max_turns=3)
    async with replica(nats_url, namespace, DEMO), replica(nats_url, namespace, DEMO, only=["turns"]):
        _, alike = await doctor("--nats", nats_url)
        async with replica(nats_url, namespace, stricter, only=["turns"]):
            _, unlike = await doctor("--nats", nats_url)
        _, outdated = await doctor("--nats", nats_url, config="[agents.default]\nmax_turns = 3\n")

    assert [found["agent default"]["status"] for found in (alike, unlike, outdated)] == ["ok", "warning", "warning"]
    digest = definition_digest(Config.of([stricter]), stricter)
    assert f"{digest} in turns on {socket.gethostname()}:{os.getpid()}" in unlike["agent default"]["detail"]
    assert "not the configuration's" in outdated["agent default"]["detail"]


async def test_a_tight_server_is_read_through_its_monitoring_port(doctor, tmp_path, namespace):
    monitor = f"127.0.0.1:{free_port()}"
    config = f'http: "{monitor}"\nmax_payload: 32KB\njetstream {{ max_file_store: 100KB }}'
    with NatsServer(tmp_path / "nats", config) as server:
        async with caller(server.url, namespace) as other:
            await other.nc.jetstream().add_stream(name="other")
            for _ in range(9):
                await other.nc.jetstream().publish("other", bytes(10_000))
        _, findings = await doctor("--nats", server.url, "--monitor", f"http://{monitor}")
        _, misdirected = await doctor("--nats", server.url, "--monitor", f"http://{monitor}/elsewhere")

    statuses = [findings[check]["status"] for check in ("max_payload", "max_file_store", "fsync", "pings")]
    assert statuses == ["failed", "warning", "warning", "warning"]
    assert "ping_interval" in findings["pings"]["remedy"]
    assert "monitor" in failed(misdirected)


@pytest.mark.parametrize("file", ["single.conf", "cluster.conf"])
async def test_the_pings_of_the_deployed_servers_pass(doctor, tmp_path, file):
    monitor = f"127.0.0.1:{free_port()}"
    pings = [line for line in (ROOT / "deploy/nats" / file).read_text().splitlines() if line.startswith("ping_")]
    with NatsServer(tmp_path / "nats", "\n".join([f'http: "{monitor}"', *pings])) as server:
        _, findings = await doctor("--nats", server.url, "--monitor", f"http://{monitor}")

    assert (findings["pings"]["status"], "within 6 s" in findings["pings"]["detail"]) == ("ok", True)


async def test_the_jetstream_of_another_domain_is_the_one_that_is_checked(doctor, tmp_path, namespace, monkeypatch):
    async with hub_and_leaf(tmp_path) as (_, leaf):
        monkeypatch.setenv("TURNSTREAM_NATS_JETSTREAM_DOMAIN", "hub")
        async with replica(leaf.url, namespace, DEMO):
            status, findings = await doctor("--nats", leaf.url)

    assert status == 0 and "no streams yet" not in findings["replicas"]["detail"]


async def test_each_model_is_called_and_no_key_is_printed(doctor, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sk-never-printed")
    async with ModelServer() as good, ModelServer() as refusing:
        refusing.replies.append({"error": {"status": 401, "body": {"error": {"message": "Bad sk-never-printed"}}}})
        models = {
            "good": (good.url, "SHOP_KEY"),
            "refusing": (refusing.url, "SHOP_KEY"),
            "keyless": (good.url, "UNSET_SHOP_KEY"),
            "away": (f"http://127.0.0.1:{free_port()}", "SHOP_KEY"),
        }
        config = "".join(
            f'[models.{name}]\napi = "anthropic-messages"\nid = "m"\nbase_url = "{url}"\napi_key_env = "{key}"\n'
            f'[agents.{name}]\nmodel = "{name}"\n'
            for name, (url, key) in models.items()
        )
        _, findings = await doctor("--data", ".", config=config)
        _, uncalled = await doctor("--data", ".", "--no-model-calls")
        assert len(good.requests) == 1

    assert failed(findings) == {"model refusing", "model keyless", "model away"}
    assert failed(uncalled) == {"model keyless"}
    assert "UNSET_SHOP_KEY" in findings["model keyless"]["remedy"]
    assert "never-printed" not in json.dumps(findings)


async def test_a_bad_file_and_an_unreachable_server_are_both_reported(doctor):
    url = f"nats://user:hunter2@127.0.0.1:{free_port()}"
    status, printed = await doctor("--nats", url, config="[agents", as_json=False)

    assert status == 1
    assert [line.split()[1] for line in printed.splitlines() if line.startswith("failed")] == [
        "configuration",
        "server",
    ]
    assert "Check the URL" in printed and "hunter2" not in printed
