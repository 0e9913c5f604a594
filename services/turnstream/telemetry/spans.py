"""OpenTelemetry spans by the GenAI conventions. They hold names, ids and counts, and never what anyone said.

A run moves between processes, so its parent is the `traceparent` in its log, not the ambient context. Unless the
program has set a tracer provider, nothing is imported and that `traceparent` is passed on as it is.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from turnstream.engine.state import Call, State
from turnstream.protocol.tools import TRACEPARENT_HEADER
from turnstream.providers import Draft, Model, ModelError, ModelRequest, Providers

if TYPE_CHECKING:
    from opentelemetry import trace

# OpenTelemetry's names for the dialects' vendors, and for those of Pydantic AI's providers that it names otherwise.
_PROVIDERS = {
    "anthropic-messages": "anthropic",
    "openai-chat": "openai",
    "openai-responses": "openai",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google": "gcp.gemini",
    "google-gla": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "google-vertex": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_FINISH_REASONS = {"toolUse": "tool_call", "refused": "content_filter"}

_enclosing: ContextVar[tuple[str | None, str | None]] = ContextVar("enclosing", default=(None, None))
"""The run's id and the `traceparent` of the innermost of our spans."""


class Span:
    """A span of ours. Whatever is called inside it takes `traceparent` as its parent."""

    def __init__(self, traceparent: str | None, recording: "trace.Span | None" = None) -> None:
        self.traceparent, self.recording = traceparent, recording

    def fail(self, error_type: str) -> None:
        """Record only the error's type, since an error's message may quote the conversation."""
        if self.recording:
            from opentelemetry.trace import StatusCode

            self.recording.set_attribute("error.type", error_type)
            self.recording.set_status(StatusCode.ERROR)


@contextmanager
def invoking_agent(state: State) -> Iterator[None]:
    """One worker's stretch of a run. A retry, an approval, a compaction or a takeover begins another."""
    if not state.run:
        yield
        return
    with _span(state, "invoke_agent", state.run.agent, {}):
        yield


@contextmanager
def executing_tool(state: State, call: Call) -> Iterator[Span]:
    with _span(
        state, "execute_tool", call.name, {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id}
    ) as span:
        yield span


async def complete(state: State, providers: Providers, model: Model, request: ModelRequest, draft: Draft) -> None:
    """`providers.complete`, as a part of the run's trace."""
    attributes = {
        "gen_ai.provider.name": _provider_name(model),
        "gen_ai.request.model": model.id,
        "gen_ai.request.max_tokens": request.max_tokens,
    }
    with _span(state, "chat", model.id, attributes, model.base_url) as span:
        try:
            await providers.complete(model, replace(request, traceparent=span.traceparent), draft)
            if span.recording:
                reason = _FINISH_REASONS.get(draft.stop_reason, draft.stop_reason)
                span.recording.set_attribute("gen_ai.response.finish_reasons", [reason])
        finally:
            if span.recording:
                span.recording.set_attributes(_usage(draft))


def _provider_name(model: Model) -> str:
    _, bridged, vendor = model.api.partition("pydantic-ai:")
    return _PROVIDERS.get(vendor, vendor) if bridged else _PROVIDERS.get(model.api, "turnstream")


def _usage(draft: Draft) -> dict[str, float]:
    usage = draft.usage
    cost = {} if usage.cost is None else {"turnstream.cost": usage.cost}
    return cost | {
        "gen_ai.usage.input_tokens": usage.input
        + usage.cache_read
        + usage.cache_write,  # OpenTelemetry counts them all.
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write,
    }


@contextmanager
def _span(state: State, operation: str, name: str, attributes: dict[str, Any], url: str = "") -> Iterator[Span]:
    run, api = state.run, sys.modules.get("opentelemetry.trace")
    parent = run.traceparent if run else None
    if not (tracer := api and _tracer(api.get_tracer_provider())):
        yield Span(parent)
        return

    from opentelemetry.trace import SpanKind, get_current_span
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    attributes |= {
        "gen_ai.operation.name": operation,
        "gen_ai.conversation.id": state.session_id,
        "gen_ai.agent.name": run.agent if run else state.agent,
    }
    if state.tenant:
        attributes["turnstream.tenant"] = state.tenant
    if run:
        attributes["turnstream.run.id"] = run.id
        enclosing_run, enclosing = _enclosing.get()
        parent = enclosing if enclosing_run == run.id else parent
        if run.answer and run.answer.agent_version:
            attributes["gen_ai.agent.version"] = run.answer.agent_version
            if enclosing_run == run.id:  # The run's own span began before its version was known.
                get_current_span().set_attribute("gen_ai.agent.version", run.answer.agent_version)
    if url:
        server = urlsplit(url)
        attributes["server.address"] = server.hostname
        attributes["server.port"] = server.port or (443 if server.scheme == "https" else 80)
    propagator, headers = TraceContextTextMapPropagator(), dict[str, str]()
    with tracer.start_as_current_span(
        f"{operation} {name}",
        propagator.extract({TRACEPARENT_HEADER: parent} if parent else {}),
        SpanKind.CLIENT if url else SpanKind.INTERNAL,
        attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as recording:
        propagator.inject(headers)
        span = Span(headers.get(TRACEPARENT_HEADER, parent), recording)
        token = _enclosing.set((run.id if run else None, span.traceparent))
        try:
            yield span
        except Exception as error:
            span.fail(error.kind if isinstance(error, ModelError) else type(error).__name__)
            raise
        finally:
            _enclosing.reset(token)


@lru_cache(1)
def _tracer(provider: "trace.TracerProvider") -> "trace.Tracer | None":
    from opentelemetry.trace import ProxyTracerProvider

    unset = isinstance(provider, ProxyTracerProvider)
    return None if unset else provider.get_tracer("turnstream", version("turnstream"))
