"""deploy/Dockerfile and deploy/compose.yaml on a real container engine, with the agent of compose/."""

import asyncio
import json
import shutil
import subprocess
import uuid
from contextlib import closing, suppress
from pathlib import Path

import docker
import httpx
import pytest
from testcontainers.compose import DockerCompose

import turnstream
from tests.deploy.support import DEPLOY, SECRETS
from tests.support.office import docx, xlsx
from tests.support.waiting import until
from turnstream import NatsOptions

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # The first test also waits for the image to be built.

NODES = ("nats-1", "nats-2", "nats-3")
PATIENCE_S = 120


@pytest.fixture(scope="module")
def engine():
    if not shutil.which("docker") or subprocess.run(["docker", "compose", "version"], capture_output=True).returncode:
        pytest.skip("needs the docker command, with Compose")
    try:
        docker.from_env(timeout=5).close()
    except docker.errors.DockerException as error:
        pytest.skip(f"needs a container engine, at Docker's usual socket or at $DOCKER_HOST: {error}")
    with closing(docker.from_env()) as client:
        yield client


@pytest.fixture(scope="module")
def compose(engine, request):
    """It starts only if every health check passes."""
    files = [DEPLOY / "compose.yaml", Path(__file__).parent / "compose/override.yaml"]
    files += request.config.getoption("--compose-override")
    # Under the file's own name, the end of the test would delete the volumes of a real deployment.
    project = f"turnstream-test-{uuid.uuid4().hex[:8]}"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (SECRETS | {"COMPOSE_PROJECT_NAME": project}).items():
            patch.setenv(name, value)
        compose = DockerCompose(DEPLOY, [str(file) for file in files], build=True)
        try:
            compose.start()
            yield compose
        finally:
            print(*compose.get_logs())
            compose.stop()
            with suppress(docker.errors.ImageNotFound):  # The build may have failed.
                engine.images.remove(f"{project}-api", noprune=True)  # Its layers make the next build quick.


@pytest.fixture(scope="module")
def nats_urls(compose):
    return ",".join(f"nats://127.0.0.1:{compose.get_service_port(node, 4222)}" for node in NODES)


@pytest.fixture
async def client(nats_urls):
    options = NatsOptions(user="service", password=SECRETS["SERVICE_PASSWORD"])
    async with turnstream.connect(nats_urls, options=options) as client:
        yield client


def containers_of(service, compose, engine):
    return [engine.containers.get(one.ID) for one in compose.get_containers() if one.Service == service]


def test_a_service_logs_its_servers_and_no_secret(compose):
    log = "".join(compose.get_logs())
    assert "on nats://nats-1:4222,nats://nats-2:4222,nats://nats-3:4222." in log
    assert not any(secret in log for secret in SECRETS.values())


def test_the_gateway_answers_and_every_published_port_is_on_loopback(compose):
    url = f"http://127.0.0.1:{compose.get_service_port('fanout', 8080)}"
    headers = {"Authorization": f"Bearer {SECRETS['HTTP_TOKEN']}"}
    with httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_S, trust_env=False) as web:
        session = web.post("/v1/sessions", json={}).json()["sessionId"]
        reply = web.post(f"/v1/sessions/{session}/prompt", json={"message": "hello", "wait": True})

    assert reply.json()["outcome"] == "completed"
    ports = [port for one in compose.get_containers() for port in one.Publishers]
    assert {port.URL for port in ports if port.PublishedPort} == {"127.0.0.1"}


async def test_the_image_runs_a_script_and_reads_documents_as_an_ordinary_user(compose, client):
    session = await client.create_session()
    await session.files.write("/sales.xlsx", xlsx(Sales={"A1": 20, "B1": 22}))
    await session.files.write("/letter.docx", docx("Dear Ann"))
    script = "sum(int(cell) for cell in open('/sales.xlsx').read().split()[-1].split(','))"

    assert "42" in (await session.run(f"call run_code {json.dumps({'code': script})}")).text
    assert "Dear Ann" in (await session.run('call read_file {"path": "/letter.docx"}')).text
    assert compose.exec_in_container(["id", "-u"], "turns")[0].strip() == "10001"
    assert "Violation" not in "".join(compose.get_logs(*NODES))  # The services' role was refused no subject.


async def test_an_approved_tool_is_answered_though_a_nats_server_and_its_worker_are_killed(compose, engine, client):
    session = await client.create_session()
    run = asyncio.ensure_future(session.run('call refund {"order": 7}'))

    async def approvals():
        return (await session.get_state()).pending_approvals

    async def hosts():
        return [event.entry.data for event in await session.events() if event.type == "entry_appended"]

    [approval] = await until(approvals, timeout_s=PATIENCE_S)
    [log] = [one for one in await client.nc.jetstream().streams_info() if session.id in one.config.name]
    [leader] = containers_of(log.cluster.leader, compose, engine)
    workers = {one.attrs["Config"]["Hostname"]: one for one in containers_of("turns", compose, engine)}

    await asyncio.to_thread(leader.kill)
    await session.approve(approval.approval_id, allow=True)
    [first] = await until(hosts, timeout_s=PATIENCE_S)
    killed = workers.pop(first)
    await asyncio.to_thread(killed.kill)
    [(second, survivor)] = workers.items()
    await asyncio.to_thread(survivor.exec_run, ["touch", "/tmp/go"])

    assert f"Refunded order 7 on {second}." in (await asyncio.wait_for(run, PATIENCE_S)).text
    assert not {leader.short_id, killed.short_id} & {one.short_id for one in engine.containers.list()}
