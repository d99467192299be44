"""Prometheus metrics. A scrape reaches one replica, so each posts its own where the others can read them."""

from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class MetricsStoreProtocol(Protocol):
    """A metrics store is where the replicas of a service leave their metrics for each other."""

    def post(self, replica: str, metrics: bytes) -> None: ...
    def read(self) -> dict[str, bytes]:
        """Return what each live replica last posted."""


class Metrics:
    """These are one replica's metrics. `queued` returns how many requests it holds."""

    def __init__(self, replica: str, store: MetricsStoreProtocol | None, queued: Callable[[], float]) -> None:
        self._replica = replica
        self._store = store
        self._registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "raytrain", "registry": self._registry}
        self._requests = Counter("requests", "Requests by their status.", ["model", "status"], **common)
        self._inputs = Counter("inputs", "Texts that were answered.", ["model"], **common)
        self._seconds = Histogram("request_seconds", "Time to answer.", ["model"], buckets=_SECONDS, **common)
        self.batch_size = Histogram("batch_size", "Examples in a batch.", buckets=[2**n for n in range(9)], **common)
        self._stale = Gauge("model_stale", "1 while a model's new version does not load.", ["model"], **common)
        Gauge("requests_held", "Requests that are waiting or running.", **common).set_function(queued)

    def watch_model(self, name: str, is_stale: Callable[[], bool]) -> None:
        self._stale.labels(name).set_function(is_stale)

    def count(self, model: str, status: int, inputs: int = 0, seconds: float = 0) -> None:
        self._requests.labels(model, status).inc()
        if inputs:
            self._inputs.labels(model).inc(inputs)
            self._seconds.labels(model).observe(seconds)

    def post(self) -> None:
        if self._store:
            self._store.post(self._replica, generate_latest(self._registry))

    def of_all_replicas(self) -> bytes:
        """Return the metrics of every replica in Prometheus's text format, each with a `replica` label."""
        posted = dict(self._store.read()) if self._store else {}
        posted[self._replica] = generate_latest(self._registry)
        merged: Any = SimpleNamespace(collect=lambda: _merged(posted.items()))
        return generate_latest(merged)


def _merged(posted: Iterable[tuple[str, bytes]]) -> Iterator[Metric]:
    families: dict[str, Metric] = {}
    for replica, text in posted:
        for each in text_string_to_metric_families(text.decode()):
            family = families.setdefault(each.name, Metric(each.name, each.documentation, each.type))
            family.samples += [sample._replace(labels=sample.labels | {"replica": replica}) for sample in each.samples]
    return (family for name, family in families.items() if not name.endswith("_created"))
