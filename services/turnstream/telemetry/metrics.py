"""Prometheus metrics."""

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from turnstream.store import Store


class Metrics:
    def __init__(self, store: Store) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)

    async def scrape(self) -> bytes:
        return generate_latest(self._registry)
