import os
import re
import shutil
import subprocess

import pytest
import yaml

import turnstream
from tests.deploy.support import DEPLOY, SECRETS, Node, compose_services, make_certificate, recent_server
from tests.store.rig import call, rigged
from tests.support.nats import NatsServer
from tests.support.pages import snippets
from turnstream import Agent, CommandError, NatsOptions
from turnstream.agents.calling.child_processes import MEMORY_BYTES, PROCESSES
from turnstream.runtime import SERVICES


def manifests(name):
    return list(yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text()))


def container(manifest):
    [only] = manifest["spec"]["template"]["spec"]["containers"]
    return only


async def test_the_single_server_needs_its_token_and_tls(tmp_path):
    binary, ca, token = recent_server(), make_certificate(tmp_path), SECRETS["HTTP_TOKEN"]
    with Node(tmp_path / "nats").running(binary, "single.conf", {"NATS_TOKEN": f'"{token}"'}) as node:
        options = NatsOptions(token=token, ca=ca)
        async with turnstream.serve([Agent(name="default")], nats=node.url, options=options) as client:
            assert (await (await client.create_session()).run("hello")).text
        with pytest.raises(CommandError, match="refused the credentials"):
            await turnstream.connect(node.url, options=NatsOptions(token="wrong", ca=ca))
        with pytest.raises(CommandError, match="certificate verify failed"):
            await turnstream.connect(node.url, options=NatsOptions(token=token))


async def test_the_service_role_may_use_every_subject_that_the_services_need(tmp_path, monkeypatch):
    """NATS refuses a subject without a word to the caller, so a feature would only stop working. Its log tells."""
    for name in ("SERVICE_PASSWORD", "CLIENT_PASSWORD", "AUDITOR_PASSWORD"):
        monkeypatch.setenv(f"NATS_{name}", f'"{SECRETS[name]}"')
    monkeypatch.setenv("TURNSTREAM_NATS_USER", "service")
    monkeypatch.setenv("TURNSTREAM_NATS_PASSWORD", SECRETS["SERVICE_PASSWORD"])
    with NatsServer(tmp_path, (DEPLOY / "nats/roles.conf").read_text()) as server:
        async with rigged(server.url, "turnstream") as rig:
            session = await rig.session(call("repeat", text="x", times=2_000_000))
            await rig.archive(session)
            await rig.ask_for_refund(await rig.fork(session))
            await rig.api.call(session, "get_commands")
            await rig.listed()
            monkeypatch.setattr("turnstream.bus.bulk.PIPELINE", 0)  # So that search needs a consumer.
            assert len(await rig.listed(waiting="approval")) == 1
            await rig.api.call(session, "delete", includeForks=True, wait=True)

        assert [line for line in server.log.read_text().splitlines() if "Violation" in line] == []


def test_kubernetes_runs_the_commands_and_sets_the_variables_that_compose_does():
    """So what the tests show of the one holds for the other."""
    compose, [shared] = compose_services(), manifests("every-service.yaml")
    deployments = {one["metadata"]["name"]: one for one in manifests("services.yaml")}
    for name in SERVICES:
        own = container(deployments[f"turnstream-{name}"])
        variables = {variable["name"] for variable in own.get("env", []) + container(shared)["env"]}
        assert own["args"] == compose[name]["command"]
        assert variables >= compose[name]["environment"].keys()

    [nats] = [container(one) for one in manifests("nats.yaml") if one["kind"] == "StatefulSet"]
    assert (nats["image"], nats["command"]) == (compose["nats-1"]["image"], compose["nats-1"]["command"])
    assert {variable["name"] for variable in nats["env"]} >= compose["nats-1"]["environment"].keys()


def test_a_pod_has_the_memory_for_all_the_files_that_it_may_convert_at_once():
    [shared] = manifests("every-service.yaml")
    limit_gib = int(container(shared)["resources"]["limits"]["memory"].removesuffix("Gi"))
    assert limit_gib * 2**30 > PROCESSES * MEMORY_BYTES


def test_the_image_has_the_extras_that_the_manual_teaches():
    manual = "".join(page.read_text() for page in (DEPLOY.parent / "docs").glob("*.md"))
    taught = {name for names in re.findall(r"turnstream\[([\w,-]+)\]", manual) for name in names.split(",")}
    [installed] = re.findall(r'"\.\[(.+)\]"', (DEPLOY / "Dockerfile").read_text())
    assert set(installed.split(",")) == taught


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_the_manual_makes_every_secret_in_a_private_file(tmp_path):
    (tmp_path / "deploy").mkdir()
    subprocess.run(["sh", "-ec", *snippets("docs/operations.md", "sh")], cwd=tmp_path, check=True)

    file = tmp_path / "deploy/.env"
    made = dict(line.split("=") for line in file.read_text().splitlines())
    assert made.keys() == SECRETS.keys() and len(set(made.values())) == len(made)
    assert file.stat().st_mode & 0o077 == 0


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs the docker-compose command")
def test_compose_accepts_its_file():
    command = ["docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--quiet"]
    assert subprocess.run(command, env=os.environ | SECRETS, timeout=60).returncode == 0


@pytest.mark.skipif(not shutil.which("kubectl"), reason="needs the kubectl command")
def test_kustomize_gives_every_service_its_probes():
    built = yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", DEPLOY], timeout=60))
    containers = [container(one) for one in built if one["kind"] == "Deployment"]
    paths = [[one[f"{probe}Probe"]["httpGet"]["path"] for probe in ("liveness", "readiness")] for one in containers]
    assert paths == [["/healthz", "/readyz"]] * len(SERVICES)
