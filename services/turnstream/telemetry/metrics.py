"""Prometheus metrics: counts of what this process commits, and depths that are read from JetStream when scraped.

No label takes a value that a caller or a model can make up, so the series are bounded and tell nothing of a session.
"""

import asyncio
from collections.abc import Collection, Iterator
from importlib.metadata import version
from itertools import groupby
from time import monotonic, time
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from turnstream.agents import Config
from turnstream.engine import notes
from turnstream.engine.step import Step
from turnstream.protocol import events as ev
from turnstream.protocol.messages import AssistantMessage, Usage
from turnstream.scheduling.claims import Claims
from turnstream.scheduling.shares import Shares
from turnstream.store import Store
from turnstream.store.tables.queues import QueueName
from turnstream.telemetry.jetstream import JetStream, Unanswered

FRESH_S = 1.0
"""Anyone who reaches the port may scrape, so JetStream is asked at most this often."""

_BUCKETS_S = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Metrics:
    def __init__(self, store: Store, claims: Claims, shares: Shares, config: Config) -> None:
        model_ids = {model.id for model in map(config.model, config.model_names) if model}
        self._registry, self._gauges = CollectorRegistry(), _Gauges(store, claims, shares)
        ProcessCollector(registry=self._registry)
        self._registry.register(self._gauges)
        store.observers.append(_CommitCounters(self._registry, model_ids).observe)

    async def scrape(self) -> bytes:
        await self._gauges.refresh()
        return generate_latest(self._registry)


class _CommitCounters:
    """Each commit is counted only by the process that made it, so the counters can be summed across replicas."""

    def __init__(self, registry: CollectorRegistry, model_ids: Collection[str]) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"turnstream_{name}", meaning, ("agent", *labels), registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"turnstream_{name}", meaning, ("agent", *labels), registry=registry, buckets=_BUCKETS_S)

        self._model_ids = model_ids
        self._started = counter("runs_started", "Runs started.")
        self._runs = counter("runs", "Runs settled.", "outcome")
        self._failures = counter("failures", "Inputs that failed, by their error code.", "code")
        self._tokens = counter("tokens", "Tokens, those of summaries included.", "model", "type")
        self._retries = counter("retries", "Model calls scheduled again.", "of")
        self._takeovers = counter("takeovers", "Runs that another worker took over.")
        self._compactions = counter("compactions", "Compactions ended.", "reason", "outcome")
        self._approvals = counter("approvals", "Approvals requested and resolved.", "status")
        self._waits = counter("waits", "Waits started, by kind.", "kind")
        self._waits_ended = counter("waits_ended", "Waits ended.", "reason")
        self._timers = counter("timers", "Timers set, fired and cancelled.", "status")
        self._slowed = counter("chains_slowed", "Timers and sub-agents put off because runs kept starting runs.")
        self._children = counter("subagents", "Sub-agents that this agent started.")
        self._model_calls = histogram("model_call_seconds", "Model answers, start to end.", "model", "stop_reason")
        self._tool_calls = histogram("tool_call_seconds", "Tool calls that ran.", "outcome")

    def observe(self, step: Step) -> None:
        agent = step.state.agent
        for record in step.records:
            match record:
                case ev.MessageEnd(message=AssistantMessage() as answer):
                    model = answer.model if answer.model in self._model_ids else "other"
                    took_s = max(0, record.time - answer.timestamp) / 1000
                    self._model_calls.labels(agent, model, answer.stop_reason).observe(took_s)
                    self._count_tokens(agent, model, answer.usage)
                case notes.RunOpened():
                    self._started.labels(agent).inc()
                case ev.AgentSettled():
                    self._runs.labels(agent, record.outcome).inc()
                case ev.InputFinished(outcome="failed"):
                    self._failures.labels(agent, record.error_code or "other").inc()
                case ev.ToolExecutionEnd(duration_ms=int(duration_ms)):
                    self._tool_calls.labels(agent, "error" if record.is_error else "ok").observe(duration_ms / 1000)
                case ev.AutoRetryStart():
                    self._retries.labels(agent, "answer").inc()
                case ev.SummarizationRetryScheduled():
                    self._retries.labels(agent, "summary").inc()
                case ev.RunResumed():
                    self._takeovers.labels(agent).inc()
                case ev.ApprovalRequested(child_id=None):
                    self._approvals.labels(agent, "requested").inc()
                case ev.ApprovalResolved(child_id=None):
                    self._approvals.labels(agent, record.decision).inc()
                case ev.WaitStarted(child_id=None) | ev.WaitStarted(kind="agent"):  # A child counts its own questions.
                    self._waits.labels(agent, record.kind).inc()
                case ev.WaitEnded(child_id=None):
                    self._waits_ended.labels(agent, record.reason).inc()
                case ev.ChainSlowed():
                    self._slowed.labels(agent).inc()
                case ev.TimerSet() | ev.TimerFired() | ev.TimerCancelled():
                    self._timers.labels(agent, record.type.removeprefix("timer_")).inc()
                case notes.ChildAdded():
                    self._children.labels(agent).inc()
                case ev.CompactionEnd(result=result):
                    outcome = "completed" if result else "aborted" if record.aborted else "failed"
                    self._compactions.labels(agent, record.reason, outcome).inc()
                    self._count_tokens(agent, "summary", result.usage if result else Usage())
                case ev.SessionRewound(usage=Usage() as usage) | notes.Spent(usage=usage):
                    self._count_tokens(agent, "summary", usage)

    def _count_tokens(self, agent: str, model: str, usage: Usage) -> None:
        for kind in ("input", "output", "cache_read", "cache_write"):
            if (count := getattr(usage, kind)) > 0:
                self._tokens.labels(agent, model, kind).inc(count)


class _Gauges(Collector):
    """The gauges from JetStream are the same on every replica, and are left out while it does not answer."""

    def __init__(self, store: Store, claims: Claims, shares: Shares) -> None:
        self._claims, self._shares = claims, shares
        self._store, self._jetstream = store, JetStream(store.bus.nc)
        self._version = version("turnstream")
        self._from_jetstream: list[Metric] = []
        self._read_at = -FRESH_S
        self._reading = asyncio.Lock()

    def collect(self) -> Iterator[Metric]:
        nc = self._store.bus.nc
        info = GaugeMetricFamily("turnstream_info", "This process.", labels=("version", "namespace"))
        info.add_metric((self._version, self._store.names.namespace), 1)
        yield info
        yield _gauge("sessions_working", "Runs, summaries and shell commands held here.", len(self._claims))
        yield self._tenants_waiting()
        yield _gauge("nats_connected", "Whether this process is connected.", nc.is_connected)
        yield CounterMetricFamily("turnstream_nats_reconnects", "Reconnections.", nc.stats["reconnects"])
        yield _gauge("jetstream_up", "Whether JetStream answered this scrape.", bool(self._from_jetstream))
        yield from self._from_jetstream

    def _tenants_waiting(self) -> Metric:
        meaning = "Tenants' work that this worker could take, by what it waits for."
        gauge = GaugeMetricFamily("turnstream_tenant_work_waiting", meaning, labels=("reason",))
        for reason, held_back in (("slots", False), ("max_runs", True)):
            shares = [share for share in self._shares if share.is_held_back == held_back]
            gauge.add_metric((reason,), sum(len(share.waiting) for share in shares))
        return gauge

    async def refresh(self) -> None:
        async with self._reading:
            if monotonic() - self._read_at >= FRESH_S:
                try:
                    self._from_jetstream = await self._read()
                except Unanswered:
                    self._from_jetstream = []
                self._read_at = monotonic()

    async def _read(self) -> list[Metric]:
        jetstream, names, labels = self._jetstream, self._store.names, ("queue", "agent")
        depth = GaugeMetricFamily("turnstream_queue_depth", "Work that no worker has taken.", labels=labels)
        taken = GaugeMetricFamily("turnstream_queue_taken", "Work in progress, or waiting for its time.", labels=labels)
        for queue in get_args(QueueName):
            for consumer in await jetstream.consumers(names.stream(queue)):
                depth.add_metric((queue, consumer.name), consumer.num_pending)
                taken.add_metric((queue, consumer.name), consumer.num_ack_pending)
        of_tenants = GaugeMetricFamily("turnstream_tenant_work", "Tenants' work, begun or not.", labels=("agent",))
        tickets = await jetstream.subjects(names.stream("line"), names.subject("line", "ticket", ">"))
        for agent, group in groupby(sorted(ticket.split(".")[3] for ticket in tickets)):
            of_tenants.add_metric((agent,), len(list(group)))
        notices = (await jetstream.stream(names.stream("fanout"))).state
        lag_s = max(0, time() - notices.first_ts.timestamp()) if notices.messages else 0
        _, live = await jetstream.stream_names(names.log("*"))
        return [
            depth,
            taken,
            of_tenants,
            _gauge("feed_lag_seconds", "How long the oldest events have waited for the fanout service.", lag_s),
            _gauge("live_streams", "Sessions that have a stream, and so are not archived.", live),
            _gauge("storage_bytes", "What the NATS account has stored.", (await jetstream.account()).storage),
        ]


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"turnstream_{name}", meaning, value)
