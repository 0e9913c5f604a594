"""Sending spans to the collector that OpenTelemetry's own environment variables name."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

logger = logging.getLogger(__name__)

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


@contextmanager
def exporting() -> Iterator[None]:
    """Set a tracer provider if a collector is named, and send what it still holds at the end."""
    provider = _provider() if any(map(os.environ.get, _ENDPOINTS)) else None
    try:
        yield
    finally:
        if provider:
            provider.shutdown()


def _provider() -> "TracerProvider | None":
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        # A platform may set the variable for every process, so this is no reason not to serve.
        logger.warning("An OTLP endpoint is set, but no spans are sent. Install turnstream[otel].")
        return None
    if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return None  # A module that the configuration imports has set its own.
    if "service.name=" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        os.environ.setdefault("OTEL_SERVICE_NAME", "turnstream")
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    return provider
