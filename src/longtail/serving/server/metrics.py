"""Figures for Prometheus. No label holds anything that a request chose."""

import os
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from longtail.serving.server.live import LiveModel

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # where workers keep their counts, if there are several
_SECONDS = 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10


class ServerMetrics:
    """Counts are over all the workers. The model's state is that of the one that is asked."""

    def __init__(self, live: LiveModel) -> None:
        self._live, self._registry = live, CollectorRegistry()
        self._registry.register(self)
        own: CollectorRegistry | None = self._registry
        if SHARED_FOLDER in os.environ:
            own, _ = None, MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
        self._requests = Counter("longtail_requests", "Answers.", ["route", "status"], registry=own)
        self._seconds = Histogram(
            "longtail_request_seconds",
            "From a request's headers to its answer, if that has status 200.",
            ["route"],
            buckets=_SECONDS,
            registry=own,
        )
        self._scores = Counter("longtail_scores", "Rows or items given.", ["route"], registry=own)

    def count(self, route: str, status: int, seconds: float, scores: int) -> None:
        self._requests.labels(route, status).inc()
        if status == 200:
            self._seconds.labels(route).observe(seconds)
            self._scores.labels(route).inc(scores)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        live = self._live
        info = GaugeMetricFamily("longtail_model_info", "The model in use.", labels=["version"])
        info.add_metric([live.served.version], 1)
        yield info
        yield GaugeMetricFamily(
            "longtail_model_stale", "1 while a newer model cannot be used.", live.is_stale
        )
        yield GaugeMetricFamily(
            "longtail_model_since_seconds", "When it was taken up, since 1970.", live.served.since
        )
