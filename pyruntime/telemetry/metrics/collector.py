"""Answers a scrape of /metrics, by reading the counters that definitions.py lists from the core.

It writes Prometheus's text format itself, because prometheus_client adds `_total` to the name of
every counter, and neither Triton's counters nor its models' have that ending.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pyruntime import _core
from pyruntime._core import Code, Engine, GraphScheduler, Histogram, Latency, Statistics
from pyruntime.graphs.definition import Feeders
from pyruntime.options.fields import MetricsOptions
from pyruntime.repository.catalog import Catalog
from pyruntime.repository.loaded_version import LoadedVersion
from pyruntime.supervisor.model_metrics import Family, ModelMetrics
from pyruntime.telemetry.metrics import definitions as groups
from pyruntime.telemetry.metrics.definitions import MetricGroup, Source, Value
from pyruntime.telemetry.metrics.hardware import GpuMonitor, HostMonitor

_FIRST_RESPONSE_BOUNDS_MS = (100, 500, 2000, 5000)
_NO_MODEL = (("model", ""), ("version", ""))
_FAILURE_REASONS = {
    Code.UNAVAILABLE: "REJECTED",
    Code.DEADLINE_EXCEEDED: "REJECTED",
    Code.CANCELLED: "CANCELED",
    Code.INTERNAL: "BACKEND",
    Code.UNKNOWN: "BACKEND",
    Code.STEP_FAILED: "BACKEND",
}

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

Labels = Sequence[tuple[str, str]]
_Versions = Sequence[tuple[Labels, LoadedVersion]]

_IN_HELP = str.maketrans({"\\": r"\\", "\n": r"\n"})
_IN_LABEL = _IN_HELP | {ord('"'): r"\""}


class MetricsCollector:
    def __init__(self, engine: Engine, options: MetricsOptions) -> None:
        self._engine = engine
        self._options = options
        self._host = HostMonitor() if options.has_cpu else None
        self._gpus = GpuMonitor(options.gpu_interval_ms) if options.has_gpu else None

    def close(self) -> None:
        if self._gpus is not None:
            self._gpus.close()

    def watch(self, version: LoadedVersion) -> None:
        """Turns on the summaries and the histogram that the options ask for, before it serves."""
        statistics = version.model.statistics
        if self._options.summary_latencies:
            statistics.keep_quantiles()
        if self._options.histogram_latencies:
            buckets = {
                control.metric_identifier.family: control.histogram_options.buckets
                for control in version.config.model_metrics.metric_control
            }.get(groups.FIRST_RESPONSE, _FIRST_RESPONSE_BOUNDS_MS)
            statistics.keep_histogram(sorted(set(filter(math.isfinite, buckets))))

    def scrape(self, catalog: Catalog, feeders: Feeders, custom: ModelMetrics) -> bytes:
        """The built-in metrics, and then those that models have declared."""
        entries = sorted(catalog.items())
        versions = [
            (_labels(version), version)
            for _, entry in entries
            for _, version in sorted(entry.versions.items())
        ]
        failures = [
            (sorted([*labels, ("reason", reason)]), count)
            for labels, version in versions
            for reason, count in _failures_by_reason(version.model.statistics).items()
        ]
        parts = [
            self._text(groups.MODEL, versions),
            self._text(groups.FAILURES, failures),
            self._text(groups.MODEL_STATE, [([("model", name)], entry) for name, entry in entries]),
            self._text(groups.LATENCY, versions),
            *self._graphs(versions, feeders),
            *self._overload(versions),
            *self._server(),
            *(
                _family(one.kind, name, one.description, _custom_samples(custom, one))
                for name, one in sorted(custom.families.items())
            ),
        ]
        return "".join(parts).encode()

    def _graphs(self, versions: _Versions, feeders: Feeders) -> Iterator[str]:
        steps: dict[Labels, dict[str, int]] = defaultdict(dict)
        pipelines, refusals = [], []
        for labels, version in versions:
            if not isinstance(graph := version.model, GraphScheduler):
                continue
            counts = version.counters.read()
            for (kind, *step), count in counts.items():
                if step:
                    steps[(*labels, ("node", step[0]), ("step", step[1]))][kind] = count
            if graph.outlives_answer:
                dropped = counts["dropped",], feeders.dropped(graph.name)
                pipelines.append((labels, (graph.backlog, *dropped)))
            refusals.append((labels, counts["refused",]))
        yield self._text(groups.GRAPH_STEP, list(steps.items()))
        yield self._text(groups.PIPELINE, pipelines)
        yield self._text(groups.GRAPH_REFUSALS, refusals)

    def _overload(self, versions: _Versions) -> Iterator[str]:
        yield self._text(groups.MEMORY_LIMIT, [((), self._engine)])
        quotas = [(labels, version.model.model_quota.bytes) for labels, version in versions]
        yield self._text(groups.MODEL_QUOTA, quotas)
        refusals = [(labels, version.counters.read()["refusals",]) for labels, version in versions]
        refusals.append((_NO_MODEL, self._engine.common_quota.refusals))
        yield self._text(groups.REFUSALS, refusals)

    def _server(self) -> Iterator[str]:
        yield self._text(groups.POOL, [((), self._engine.host_pool)])
        if self._host is not None:
            yield self._text(groups.HOST, [((), self._host.read())])
        if self._gpus is not None:
            gpus = [([("gpu_uuid", gpu.uuid)], gpu) for gpu in self._gpus.readings]
            yield self._text(groups.GPU, gpus)
        if pools := _core.device_pools(self._engine):
            devices = [([("device", str(index))], pool) for index, pool in enumerate(pools)]
            yield self._text(groups.CUDA_POOL, devices)
            yield self._text(groups.PINNED_POOL, [((), _core.pinned_pool(self._engine))])
        yield self._text(groups.TRACING, [((), self._engine.tracer.dropped)])

    def _text(self, group: MetricGroup[Source], sources: Sequence[tuple[Labels, Source]]) -> str:
        families = []
        for metric in group.metrics:
            if metric.setting and not getattr(self._options, metric.setting):
                continue
            values = ((labels, metric.read(source)) for labels, source in sources)
            series = (self._samples(metric.name, labels, value) for labels, value in values)
            families.append(_family(metric.kind, metric.name, metric.help, series))
        return "".join(families)

    def _samples(self, name: str, labels: Labels, value: Value) -> str:
        if isinstance(value, int | float):
            return _sample(name, labels, value)
        if isinstance(value, Histogram):
            return _histogram(name, labels, [*value.bounds, math.inf], value.counts, value.sum)
        return "" if value is None else "".join(self._summary(name, labels, value))

    def _summary(self, name: str, labels: Labels, latency: Latency) -> Iterator[str]:
        yield _sample(f"{name}_count", labels, latency.count)
        yield _sample(f"{name}_sum", labels, latency.ns // 1000)
        for quantile in self._options.summary_quantiles:
            ns = latency.quantile_ns(quantile)
            microseconds = math.nan if ns is None else ns / 1000
            yield _sample(name, (*labels, ("quantile", _number(quantile))), microseconds)


def _labels(version: LoadedVersion) -> Labels:
    tags = {
        "_" + re.sub(r"\W", "_", key, flags=re.ASCII): value
        for key, value in sorted(version.config.metric_tags.items())
    }
    return [*tags.items(), ("model", version.model.name), ("version", str(version.model.version))]


def _failures_by_reason(statistics: Statistics) -> dict[str, int]:
    by_reason = dict.fromkeys((*_FAILURE_REASONS.values(), "OTHER"), 0)
    for code, count in statistics.failures.items():
        by_reason[_FAILURE_REASONS.get(code, "OTHER")] += count
    return by_reason


def _custom_samples(metrics: ModelMetrics, one: Family) -> Iterator[str]:
    for labels, series in one.series.items():
        total, counts = metrics.read(series)
        if counts:
            yield _histogram(one.name, labels, series.bounds, counts, total)
        else:
            yield _sample(one.name, labels, total)


def _family(kind: str, name: str, help: str, samples: Iterable[str]) -> str:
    """A metric's HELP and TYPE lines and its samples, or nothing if it has no samples."""
    lines = "".join(samples)
    return lines and f"# HELP {name} {help.translate(_IN_HELP)}\n# TYPE {name} {kind}\n{lines}"


def _sample(name: str, labels: Labels, value: float) -> str:
    pairs = ",".join(f'{label}="{text.translate(_IN_LABEL)}"' for label, text in labels)
    return f"{name}{{{pairs}}} {_number(value)}\n" if pairs else f"{name} {_number(value)}\n"


def _histogram(
    name: str, labels: Labels, bounds: Sequence[float], counts: Sequence[float], total: float
) -> str:
    """The last bound is infinity. The counts are not cumulative."""
    buckets = (
        _sample(f"{name}_bucket", (*labels, ("le", _number(bound))), count)
        for bound, count in zip(bounds, itertools.accumulate(counts), strict=True)
    )
    totals = _sample(f"{name}_count", labels, sum(counts)) + _sample(f"{name}_sum", labels, total)
    return totals + "".join(buckets)


def _number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "+Inf" if value > 0 else "-Inf"
    return repr(value).removesuffix(".0")
