import asyncio
import json
import signal
import socket
from contextlib import asynccontextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.nats import NatsServer
from tests.support.stack import caller, replica
from tests.support.waiting import until
from turnstream import Agent, ConfigError
from turnstream.agents import Compaction, Config, Retry, Workers
from turnstream.protocol.messages import Usage
from turnstream.runtime import SERVICES, running
from turnstream.telemetry import metrics
from turnstream.testing import Call, Hold, ModelError, ScriptedModel

DEMO = Agent(name="default", model="demo")


@pytest.fixture(autouse=True)
def _scrapes_are_always_fresh(monkeypatch):
    monkeypatch.setattr(metrics, "FRESH_S", 0)


@pytest.fixture
async def api(nats_url, namespace):
    async with caller(nats_url, namespace) as one:
        yield one


@asynccontextmanager
async def served(url, namespace, agent=DEMO, only=SERVICES, http="127.0.0.1:0"):
    async with (
        caller(url, namespace) as own,
        running(Config.of([agent]), own.nc, namespace=namespace, only=only, http=http) as services,
        httpx.AsyncClient(base_url=f"http://{services.http}", trust_env=False, verify=False) as web,
    ):
        yield web


async def value(web, name, **labels):
    """The sum of the samples with these labels, or None if there are none."""
    families = text_string_to_metric_families((await web.get("/metrics")).text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"turnstream_{name}"]
    values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
    return sum(values) if values else None


async def answers(web, path, status):
    return (await web.get(path)).status_code == status


@pytest.mark.parametrize("service", SERVICES)
async def test_each_service_alone_answers_discovery_and_a_kubelets_probes(api, nats_url, namespace, service):
    async with served(nats_url, namespace, only=[service]) as web:
        for path in ("/healthz", "/readyz", "/metrics"):
            assert (await web.get(path, headers={"Host": "10.1.2.3:8080"})).status_code == 200
        found = await api.nc.subscribe(inbox := api.nc.new_inbox())
        await api.nc.publish(f"$SRV.INFO.turnstream-{service}", reply=inbox)
        while json.loads((await found.next_msg(10)).data)["metadata"]["namespace"] != namespace:
            pass


@pytest.mark.parametrize(("service", "status"), [("fanout", 403), ("api", 200)])
async def test_the_gateways_proxy_does_not_reach_the_metrics(nats_url, namespace, service, status):
    async with served(nats_url, namespace, only=[service]) as web:
        proxied = {"X-Forwarded-For": "203.0.113.7"}
        assert (await web.get("/metrics", headers=proxied)).status_code == status
        assert (await web.get("/readyz", headers=proxied)).status_code == 200


async def test_only_the_fanout_service_has_the_gateway(nats_url, namespace):
    async with (
        served(nats_url, namespace, only=["api"]) as other,
        served(nats_url, namespace, only=["fanout"]) as fanout,
    ):
        assert (await other.get("/v1/sessions")).status_code == 404
        assert (await fanout.get("/v1/sessions")).json() == {"sessions": []}
        assert (await fanout.get("/v1/sessions", headers={"Host": "10.1.2.3:8080"})).is_client_error


async def test_while_nats_is_away_a_service_is_healthy_but_not_ready(tmp_path, namespace):
    with NatsServer(tmp_path) as server:
        async with served(server.url, namespace, only=["turns"]) as web:
            server.kill()
            await until(lambda: answers(web, "/readyz", 503))
            assert await answers(web, "/healthz", 200)
            assert [await value(web, name) for name in ("nats_connected", "jetstream_up", "queue_depth")] == [
                0,
                0,
                None,
            ]

            server.start()
            await until(lambda: answers(web, "/readyz", 200))
            assert await value(web, "nats_reconnects_total") == 1


async def test_a_draining_service_is_healthy_but_not_ready(api, nats_url, namespace):
    hold, stop, started = Hold(), asyncio.Event(), asyncio.Future()

    async def serve():
        async with served(nats_url, namespace, Agent(name="default", model=ScriptedModel([hold, "done"]))) as web:
            started.set_result(web.base_url)
            await stop.wait()

    serving = asyncio.create_task(serve())
    async with httpx.AsyncClient(base_url=await started, trust_env=False) as web:
        await api.call(await api.create(), "prompt", message="go")
        await hold.reached()
        stop.set()
        await until(lambda: answers(web, "/readyz", 503))
        assert await answers(web, "/healthz", 200)
        assert await value(web, "sessions_working") == 1
        hold.release()
        await serving
        with pytest.raises(httpx.TransportError):
            await web.get("/healthz")


async def test_the_program_keeps_its_signals(nats_url, namespace):
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    async with served(nats_url, namespace, only=["api"]) as web:
        await web.get("/healthz")
        assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before


@pytest.mark.parametrize("address", ["8080", "127.0.0.1", ":80", "127.0.0.1:99999", "http://127.0.0.1:1", "a@b:1"])
async def test_a_bad_address_is_refused_with_an_example(nats_url, namespace, address):
    with pytest.raises(ConfigError, match="is not HOST:PORT, such as"):
        await served(nats_url, namespace, http=address).__aenter__()


async def test_a_busy_port_is_refused_by_name(nats_url, namespace):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"on {address}: Address already in use. Choose"):
            await served(nats_url, namespace, http=address).__aenter__()


async def test_metrics_count_runs_tokens_retries_tools_and_summaries(api, nats_url, namespace):
    def lookup() -> str:
        return "found"

    usage = Usage(input=10, output=2, cache_read=100, total_tokens=112)
    model = ScriptedModel(
        ModelError("transient", "busy"),
        [Call("lookup"), usage],
        ["done " * 200, usage],
        ModelError("final", "no"),
        ["A summary.", Usage(input=7, total_tokens=7)],
    )
    settings = {"retry": Retry(base_delay_ms=1), "compaction": Compaction(keep_recent_tokens=1)}
    async with served(nats_url, namespace, Agent(name="default", model=model, tools=[lookup], **settings)) as web:
        session = await api.create()
        for _ in range(2):
            await api.call(session, "prompt", message="go", wait=True)
        await api.call(session, "compact", wait=True)

        assert await value(web, "runs_started_total", agent="default") == 2
        assert await value(web, "runs_total", outcome="completed") == 1
        assert await value(web, "runs_total", outcome="failed") == 1
        assert await value(web, "failures_total", code="model_error") == 1
        assert await value(web, "retries_total", of="answer") == 1
        assert await value(web, "model_call_seconds_count", model="scripted") == 4
        assert await value(web, "tool_call_seconds_count", outcome="ok") == 1
        assert await value(web, "compactions_total", reason="manual", outcome="completed") == 1
        assert await value(web, "tokens_total", model="scripted", type="cache_read") == 200
        assert await value(web, "tokens_total") == (await api.call(session, "get_state"))["usage"]["totalTokens"] == 231

        async with served(nats_url, namespace, only=["api"]) as other:
            assert await value(other, "runs_total") is None


async def test_metrics_name_nothing_that_a_caller_or_a_model_made_up(api, nats_url, namespace, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)  # So that the run fails before any request.
    agent = Agent(name="default", model=ScriptedModel(Call("private_tool"), "private answer"))
    async with served(nats_url, namespace, agent) as web:
        session = await api.create(name="private name")
        await api.call(session, "prompt", message="private prompt", wait=True)
        await api.call(session, "prompt", message="again", model="openai/private-model", wait=True)

        assert await value(web, "model_call_seconds_count", model="other") == 1
        text = (await web.get("/metrics")).text
        assert "private" not in text and session not in text


async def test_depth_and_lag_show_a_stopped_service_and_its_return(api, nats_url, namespace):
    async with served(nats_url, namespace, only=["api"]) as web:
        async with replica(nats_url, namespace, DEMO, only=["turns", "fanout"]):
            pass
        for _ in range(3):
            await api.call(await api.create(), "prompt", message="hello")
        await until(lambda: value(web, "feed_lag_seconds"))
        assert await value(web, "queue_depth", queue="turns", agent="default") == 3
        assert await value(web, "live_streams") == 3
        assert await value(web, "storage_bytes") > 0

        async def caught_up():
            return [await value(web, name) for name in ("queue_depth", "queue_taken", "feed_lag_seconds")] == [0, 0, 0]

        async with replica(nats_url, namespace, DEMO, only=["turns", "fanout"]):
            await until(caught_up)


async def test_a_takeover_is_counted_by_the_worker_that_takes_over(api, nats_url, namespace):
    hold = Hold()
    agent = Agent(name="default", model=ScriptedModel([hold, "first"], "second"))
    async with replica(nats_url, namespace, agent, workers=Workers(drain_s=0)):
        await api.call(await api.create(), "prompt", message="go")
        await hold.reached()
    async with served(nats_url, namespace, agent) as web:
        await until(lambda: value(web, "runs_total"))
        assert await value(web, "takeovers_total") == 1
