"""Models' own metrics in Prometheus's text format."""

from __future__ import annotations

from collections.abc import Iterator

from pyruntime.supervisor.model_metrics import Family, ModelMetrics
from pyruntime.telemetry.metrics.exposition import family, histogram, sample


def exposition(metrics: ModelMetrics) -> bytes:
    return "".join(
        family(one.kind, name, one.description, _samples(metrics, one))
        for name, one in sorted(metrics.families.items())
    ).encode()


def _samples(metrics: ModelMetrics, one: Family) -> Iterator[str]:
    for labels, series in one.series.items():
        total, counts = metrics.read(series)
        if counts:
            yield from histogram(one.name, labels, series.bounds, counts, total)
        else:
            yield sample(one.name, labels, total)
