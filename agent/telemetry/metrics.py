"""The agent's one Prometheus registry. Names are given without their `device_agent_` prefix."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import structlog
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

log = structlog.get_logger()

PREFIX = "device_agent_"
SECONDS_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10)

Samples = Iterable[tuple[Sequence[str], float]]
Source = Callable[[], Iterable[Metric]]
M = TypeVar("M", Counter, Gauge, Histogram)


class Metrics:
    """Asking twice for one name gives one metric, so counts outlast a component's restart."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._made: dict[str, Any] = {}
        self._sources: list[Source] = []
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def counter(self, name: str, help_text: str, labels: Sequence[str] = ()) -> Counter:
        return self._make(Counter, name, help_text, labels)

    def gauge(self, name: str, help_text: str, labels: Sequence[str] = ()) -> Gauge:
        return self._make(Gauge, name, help_text, labels)

    def histogram(self, name: str, help_text: str, labels: Sequence[str] = ()) -> Histogram:
        return self._make(Histogram, name, help_text, labels, buckets=SECONDS_BUCKETS)

    def timing_scan(self, plugin: str) -> contextlib.AbstractContextManager[Any]:
        """Time one look at a plugin's hardware."""
        seconds = self.histogram("scan_duration_seconds", "Time of one hardware scan.", ["plugin"])
        timer: contextlib.AbstractContextManager[Any] = seconds.labels(plugin).time()
        return timer

    @contextlib.contextmanager
    def collecting(self, source: Source) -> Iterator[None]:
        """Ask `source` at each scrape, on the loop. It reads memory and never hardware.

        Use it for series that come and go: they need no removing.
        """
        self._sources.append(source)
        try:
            yield
        finally:
            self._sources.remove(source)

    def collect(self) -> Iterator[Metric]:
        for source in self._sources:
            try:
                yield from list(source())
            except Exception:
                log.exception("metrics left out of a scrape", source=repr(source))

    def _make(
        self, kind: type[M], name: str, help_text: str, labels: Sequence[str], **options: Any
    ) -> M:
        if name not in self._made:
            self._made[name] = kind(
                PREFIX + name, help_text, labels, registry=self.registry, **options
            )
        metric: M = self._made[name]
        return metric


def gauge_family(name: str, help_text: str, labels: Sequence[str], samples: Samples) -> Metric:
    """Build a gauge for `Metrics.collecting` from (label values, value) pairs."""
    return _filled(GaugeMetricFamily(PREFIX + name, help_text, labels=labels), samples)


def counter_family(name: str, help_text: str, labels: Sequence[str], samples: Samples) -> Metric:
    """Build a counter for `Metrics.collecting` from (label values, value) pairs."""
    return _filled(CounterMetricFamily(PREFIX + name, help_text, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    for label_values, value in samples:
        family.add_metric(label_values, value)
    return family
