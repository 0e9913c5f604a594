import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.providers.helpers import request
from tests.support.model_server import ModelServer
from tests.support.stack import ServiceProcess, caller, replica
from tests.support.waiting import until
from turnstream import Agent, Draft, Model, ProviderModel, RemoteTool, SyncToolContext
from turnstream.agents import Compaction, Retry
from turnstream.engine.state import State
from turnstream.protocol.messages import Usage
from turnstream.providers import Providers
from turnstream.telemetry.spans import complete
from turnstream.testing import Call, ModelError, ScriptedModel

TRACE_ID, CALLER_SPAN_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE_ID}-{CALLER_SPAN_ID}-01"


@pytest.fixture
def exported(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # `set_tracer_provider` works once in a process.
    return exporter.get_finished_spans


@pytest.fixture
async def api(nats_url, namespace):
    async with caller(nats_url, namespace) as one:
        yield one


def traceparent_of(span):
    return f"00-{span.context.trace_id:032x}-{span.context.span_id:016x}-{span.context.trace_flags:02x}"


async def run_with_a_remote_tool(api, nats_url):
    """The api and the worker share nothing but NATS. Gives the traceparents that the model and the tool got."""
    heard = []

    async def refund(message):
        heard.append(message.headers["traceparent"])
        await api.nc.publish(message.reply, b'{"content": "private result"}')

    await api.nc.subscribe(f"{api.namespace}.tools.refund", cb=refund)
    async with ModelServer() as server:
        model = Model(api="anthropic-messages", id="m1", base_url=server.url)
        agent = Agent(name="default", model=model, tools=[RemoteTool(name="refund", description="Refund.")])
        async with (
            replica(nats_url, api.namespace, agent, only=["api"]),
            replica(nats_url, api.namespace, agent, only=["turns"]),
        ):
            subject = f"{api.namespace}.api.{await api.create()}.prompt"
            prompt = b'{"message": "call refund {\\"note\\": \\"private argument\\"}", "wait": true}'
            await api.nc.request(subject, prompt, 30, headers={"traceparent": TRACEPARENT})
        return [re.search(r"traceparent: (\S+)", head)[1] for head in server.heads], heard


async def test_with_no_tracer_the_callers_traceparent_reaches_the_model_and_the_tool_unchanged(api, nats_url):
    assert await run_with_a_remote_tool(api, nats_url) == ([TRACEPARENT] * 2, [TRACEPARENT])


async def test_spans_hang_under_the_callers_and_are_the_parents_of_what_they_call(api, nats_url, exported):
    at_model, at_tool = await run_with_a_remote_tool(api, nats_url)

    first, tool, second, run = spans = exported()
    assert [span.name for span in spans] == ["chat m1", "execute_tool refund", "chat m1", "invoke_agent default"]
    assert (run.context.trace_id, run.parent.span_id) == (int(TRACE_ID, 16), int(CALLER_SPAN_ID, 16))
    assert {span.parent.span_id for span in (first, tool, second)} == {run.context.span_id}
    assert (at_model, at_tool) == ([traceparent_of(first), traceparent_of(second)], [traceparent_of(tool)])
    assert first.kind == trace.SpanKind.CLIENT
    assert first.attributes["gen_ai.provider.name"] == "anthropic"
    assert first.attributes["server.address"] == "127.0.0.1"
    assert first.attributes["gen_ai.response.finish_reasons"] == ("tool_call",)
    assert tool.attributes["gen_ai.tool.name"] == "refund"
    assert not any("private" in span.to_json() for span in spans)


async def test_a_run_with_no_traceparent_is_one_trace_of_its_own(api, nats_url, namespace, exported):
    def inner() -> str:
        with trace.get_tracer("user").start_as_current_span("query"):
            return "ok"

    def outer(ctx: SyncToolContext) -> str:
        return ctx.call("inner").result.text

    usage = Usage(input=10, output=2, cache_read=100, cache_write=5, total_tokens=117)
    agent = Agent(name="default", model=ScriptedModel(Call("outer"), ["done", usage]), tools=[inner, outer])
    with trace.get_tracer("user").start_as_current_span("start-up") as start_up:
        async with replica(nats_url, namespace, agent):
            await api.call(session := await api.create(), "prompt", message="go", wait=True)

    spans = {span.name: span for span in exported()}
    names = {span.context.span_id: span.name for span in exported()}
    assert {name: span.parent and names[span.parent.span_id] for name, span in spans.items()} == {
        "start-up": None,
        "invoke_agent default": None,
        "chat scripted": "invoke_agent default",
        "execute_tool outer": "invoke_agent default",
        "execute_tool inner": "execute_tool outer",
        "query": "execute_tool inner",
    }
    chat = spans["chat scripted"]
    assert chat.context.trace_id != start_up.context.trace_id
    assert chat.attributes["gen_ai.conversation.id"] == session
    assert (chat.attributes["gen_ai.usage.input_tokens"], chat.attributes["gen_ai.usage.output_tokens"]) == (115, 2)


async def test_a_failure_gives_its_kind_and_not_its_message(api, nats_url, namespace, exported):
    def broken() -> str:
        raise ValueError("private detail")

    model = ScriptedModel(ModelError("transient", "private detail"), Call("broken"), "done")
    agent = Agent(name="default", model=model, tools=[broken], retry=Retry(base_delay_ms=1))
    async with replica(nats_url, namespace, agent):
        await api.call(await api.create(), "prompt", message="go", wait=True)

    failed = [(span.name, span.attributes["error.type"]) for span in exported() if not span.status.is_ok]
    assert failed == [("chat scripted", "transient"), ("execute_tool broken", "tool_error")]
    assert not any("private" in span.to_json() for span in exported())


async def test_a_summary_has_a_span(api, nats_url, namespace, exported):
    compaction = Compaction(model=ScriptedModel(then="A summary.", id="writer"), keep_recent_tokens=1)
    async with replica(nats_url, namespace, Agent(name="default", model="demo", compaction=compaction)):
        session = await api.create()
        for _ in range(2):
            await api.call(session, "prompt", message="word " * 200, wait=True)
        await api.call(session, "compact", wait=True)

    assert "chat writer" in [span.name for span in exported()]


def test_a_program_that_uses_neither_imports_no_opentelemetry_and_no_web_server(nats_url, namespace):
    program = f"""
import asyncio, sys, turnstream

async def main():
    agents = [turnstream.Agent(name="default")]
    async with turnstream.serve(agents, nats={nats_url!r}, namespace={namespace!r}) as client:
        await (await client.create_session()).run("hello")

asyncio.run(main())
print(sorted({{"opentelemetry", "prometheus_client", "starlette", "uvicorn"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "[]\n"


async def test_serve_sends_its_spans_to_the_collector_before_it_exits(api, nats_url, namespace, tmp_path):
    batches = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            batches.extend(request.resource_spans)
            self.send_response(200)
            self.end_headers()

    (config := tmp_path / "turnstream.toml").write_text("[agents.default]\n")
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.01], daemon=True).start()
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "NO_PROXY": "127.0.0.1"}
        with ServiceProcess(nats_url, namespace, config, env=env) as service:
            await api.ready()
            await api.call(await api.create(), "prompt", message="hello", wait=True)
            service.process.terminate()
            await until(lambda: service.process.poll() == 0, what="a clean exit")
        collector.shutdown()

    assert "chat demo" in [span.name for batch in batches for scope in batch.scope_spans for span in scope.spans]
    resource = {pair.key: pair.value.string_value for pair in batches[0].resource.attributes}
    assert resource["service.name"] == "turnstream"


async def test_a_childs_spans_are_under_the_call_that_made_it(api, nats_url, exported):
    lead = Agent(name="default", model=ScriptedModel(Call("helper", task="Look."), "Done."), subagents=["helper"])
    async with replica(nats_url, api.namespace, lead, Agent(name="helper")):
        await api.call(await api.create(), "prompt", message="Go.", wait=True)

    spans = {span.name: span for span in exported()}
    assert spans["invoke_agent helper"].parent.span_id == spans["execute_tool helper"].context.span_id


@pytest.mark.parametrize(
    ("api", "name"), [("pydantic-ai:bedrock", "aws.bedrock"), ("pydantic-ai:groq", "groq"), ("local", "turnstream")]
)
async def test_a_span_names_the_vendor_behind_the_bridge_and_counts_cache_writes(exported, api, name):
    model = ProviderModel(ScriptedModel(["Yes.", Usage(cache_write=7)]), api=api)
    await complete(State(), Providers(), model, request(), Draft())

    [span] = exported()
    assert span.attributes["gen_ai.provider.name"] == name
    assert span.attributes["gen_ai.usage.cache_write.input_tokens"] == 7


async def test_spans_have_the_version_the_tenant_and_the_cost(exported, api, nats_url, namespace):
    model = ScriptedModel(["Done.", Usage(input=5, output=1, total_tokens=6, cost=0.25)])
    async with replica(nats_url, namespace, Agent(name="default", model=model, version=lambda ctx: "v2")):
        await api.call(await api.create(tenant="acme"), "prompt", message="Go.", wait=True)
        await until(lambda: len(exported()) == 2)

    chat, run = (span.attributes for span in exported())
    assert {(one["gen_ai.agent.version"], one["turnstream.tenant"]) for one in (chat, run)} == {("v2", "acme")}
    assert chat["turnstream.cost"] == 0.25
