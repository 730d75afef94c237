"""Answers one scrape with prometheus-client."""

import socket
from collections.abc import Callable, Iterator
from importlib.metadata import version
from itertools import accumulate
from typing import Any, cast

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector, core
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from modelfs.telemetry import metrics


class _Ours(Collector):
    def __init__(self, measure: Callable[[], None]) -> None:
        self._measure = measure
        self._version = version("modelfs")

    def collect(self) -> Iterator[core.Metric]:
        self._measure()
        yield core.InfoMetricFamily("modelfs", "The daemon's version.", {"version": self._version})
        yield from map(_family, metrics.ALL)


def _family(metric: metrics.Metric) -> core.Metric:
    if isinstance(metric, metrics.Histogram):
        histogram = core.HistogramMetricFamily(metric.name, metric.meaning, labels=metric.labels)
        for key, total in metric.values.items():
            bounds, counts = map(floatToGoString, metric.bounds), accumulate(metric.counts[key][:])
            histogram.add_metric(key, list(zip(bounds, counts, strict=True)), total)
        return histogram
    kind = core.GaugeMetricFamily if isinstance(metric, metrics.Gauge) else core.CounterMetricFamily
    family = kind(metric.name, metric.meaning, labels=metric.labels)
    for key, value in metric.values.items():
        family.add_metric(key, value)
    return family


def handler(measure: Callable[[], None]) -> Callable[[socket.socket], None]:
    """`measure` brings the gauges up to date."""
    registry = CollectorRegistry()
    registry.register(_Ours(measure))
    ProcessCollector(registry=registry)
    answer = MetricsHandler.factory(registry)

    def handle(connection: socket.socket) -> None:
        answer(connection, ("", 0), cast(Any, None))

    return handle
