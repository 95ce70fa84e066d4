"""The server's Prometheus metrics, read from the core when they are scraped."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pyruntime._core import Code, Engine, Latency, Statistics
from pyruntime.graphs.feeders import Feeders
from pyruntime.options import MetricsOptions
from pyruntime.repository.catalog import Catalog, Version
from pyruntime.telemetry.metrics import host
from pyruntime.telemetry.metrics.device_pools import device_pool_families
from pyruntime.telemetry.metrics.exposition import (
    Labels,
    family,
    gauge,
    histogram,
    number,
    plain_family,
    sample,
)
from pyruntime.telemetry.metrics.gpus import GpuMeter
from pyruntime.telemetry.metrics.graphs import graph_families
from pyruntime.telemetry.metrics.memory_limiter import waiting_families

_FIRST_RESPONSE = "nv_inference_first_response_histogram_ms"
_FIRST_RESPONSE_BOUNDS = (100, 500, 2000, 5000)

_Models = list[tuple[Labels, Version]]

_COUNTERS: dict[str, tuple[str, Callable[[Version], float]]] = {
    "nv_inference_request_success": (
        "Requests that succeeded",
        lambda one: one.model.statistics.success.count,
    ),
    "nv_inference_count": (
        "Rows that the model answered",
        lambda one: one.model.statistics.inference_count,
    ),
    "nv_inference_exec_count": (
        "Batches that ran",
        lambda one: one.model.statistics.execution_count,
    ),
    "pyruntime_copied_bytes_total": (
        "Tensor bytes copied into or out of the model's workers",
        lambda one: one.model.statistics.copied_bytes,
    ),
    "pyruntime_worker_restarts_total": (
        "Workers that died and were replaced",
        lambda one: one.health.restarts,
    ),
}
_GAUGES: dict[str, tuple[str, Callable[[Version], float]]] = {
    "nv_inference_pending_request_count": (
        "Requests that are not yet with a worker",
        lambda one: one.model.waiting,
    ),
    "nv_model_load_duration_secs": ("Time that loading took", lambda one: one.load_seconds),
    "pyruntime_model_instances": (
        "Workers that the model is meant to have",
        lambda one: one.health.instances,
    ),
    "pyruntime_model_instances_running": ("Workers that are up", lambda one: one.health.running),
}


class _Phase(NamedTuple):
    field: str  # of Statistics
    pattern: str  # the name, around "duration" or "summary"
    meaning: str
    count_name: str = ""  # only the cache's phases have one, and only cached models have them

    def of(self, version: Version) -> Latency:
        latency: Latency = getattr(version.model.statistics, self.field)
        return latency


_PHASES = (
    _Phase("success", "nv_inference_request_{}_us", "from arrival to answer"),
    _Phase("queue", "nv_inference_queue_{}_us", "waiting for a worker"),
    _Phase("compute_input", "nv_inference_compute_input_{}_us", "preparing inputs"),
    _Phase("compute_infer", "nv_inference_compute_infer_{}_us", "running the model"),
    _Phase("compute_output", "nv_inference_compute_output_{}_us", "handing over outputs"),
    _Phase("cache_hit", "nv_cache_hit_{}_per_model", "on cache hits", "hits"),
    _Phase("cache_miss", "nv_cache_miss_{}_per_model", "on cache misses", "misses"),
)

_FAILURE_REASONS = {
    Code.UNAVAILABLE: "REJECTED",
    Code.DEADLINE_EXCEEDED: "REJECTED",
    Code.CANCELLED: "CANCELED",
    Code.INTERNAL: "BACKEND",
    Code.UNKNOWN: "BACKEND",
    Code.STEP_FAILED: "BACKEND",
}


class Metrics:
    def __init__(self, engine: Engine, options: MetricsOptions) -> None:
        self._engine = engine
        self._options = options
        self._cpu = host.CpuMeter() if options.has_cpu else None
        self._gpus = GpuMeter(options.gpu_interval_ms) if options.has_gpu else None

    def close(self) -> None:
        if self._gpus is not None:
            self._gpus.close()

    def watch(self, version: Version) -> None:
        """Has the core keep what the options ask for. Call it before the model serves."""
        statistics = version.model.statistics
        if self._options.summary_latencies:
            statistics.keep_quantiles()
        if self._options.histogram_latencies:
            buckets = {
                control.metric_identifier.family: control.histogram_options.buckets
                for control in version.config.model_metrics.metric_control
            }.get(_FIRST_RESPONSE, _FIRST_RESPONSE_BOUNDS)
            statistics.keep_histogram(sorted(set(filter(math.isfinite, buckets))))

    def scrape(self, catalog: Catalog, feeders: Feeders) -> bytes:
        models = [
            (_labels(version), version)
            for _, entry in sorted(catalog.items())
            for _, version in sorted(entry.versions.items())
        ]
        graphs = graph_families(models, feeders)
        waiting = waiting_families(self._engine, models)
        counts = _counts(models), _states(catalog)
        parts = *counts, self._latencies(models), graphs, waiting, self._server()
        return "".join(itertools.chain(*parts)).encode()

    def _latencies(self, models: _Models) -> Iterator[str]:
        cached = [(at, one) for at, one in models if one.config.response_cache.enable]
        for phase in _PHASES:
            timed = [(at, phase.of(one)) for at, one in (cached if phase.count_name else models)]
            meaning = f"Microseconds {phase.meaning}"
            if phase.count_name:
                name = f"nv_cache_num_{phase.count_name}_per_model"
                counts = ((at, latency.count) for at, latency in timed)
                yield plain_family("counter", name, f"Cache {phase.count_name}", counts)
            if self._options.counter_latencies:
                name = phase.pattern.format("duration")
                sums = ((at, latency.ns // 1000) for at, latency in timed)
                yield plain_family("counter", name, meaning, sums)
            if self._options.summary_latencies:
                name = phase.pattern.format("summary")
                lines = (line for at, latency in timed for line in self._summary(name, at, latency))
                yield family("summary", name, meaning, lines)
        meaning = "Milliseconds from arrival to the first response"
        yield family("histogram", _FIRST_RESPONSE, meaning, _first_responses(models))

    def _summary(self, name: str, labels: Labels, latency: Latency) -> Iterator[str]:
        yield sample(f"{name}_count", labels, latency.count)
        yield sample(f"{name}_sum", labels, latency.ns // 1000)
        for quantile in self._options.summary_quantiles:
            ns = latency.quantile_ns(quantile)
            at = (*labels, ("quantile", number(quantile)))
            yield sample(name, at, math.nan if ns is None else ns / 1000)

    def _server(self) -> Iterator[str]:
        engine = self._engine
        for name, meaning, size in (
            ("pyruntime_pool_limit_bytes", "The most the pool may hold", engine.pool_limit_bytes),
            ("pyruntime_pool_resident_bytes", "What the pool holds", engine.pool_resident_bytes),
            ("pyruntime_pool_leased_bytes", "What tensors are using", engine.pool_leased_bytes),
        ):
            yield gauge(name, meaning, size)
        if self._cpu is not None:
            load, (total, used) = self._cpu.utilization(), host.memory_bytes()
            yield gauge("nv_cpu_utilization", "The host's load, from 0 to 1", load)
            yield gauge("nv_cpu_memory_total_bytes", "The host's memory", total)
            yield gauge("nv_cpu_memory_used_bytes", "The host's memory that is in use", used)
        if self._gpus is not None:
            yield self._gpus.families
        yield from device_pool_families(engine)
        name = "pyruntime_traces_dropped_total"
        meaning = "Traces that came faster than they were written"
        yield plain_family("counter", name, meaning, [((), engine.tracer.dropped)])


def _labels(version: Version) -> Labels:
    tags = {
        "_" + re.sub(r"\W", "_", key, flags=re.ASCII): value
        for key, value in sorted(version.config.metric_tags.items())
    }
    return [*tags.items(), ("model", version.model.name), ("version", str(version.model.version))]


def _counts(models: _Models) -> Iterator[str]:
    for kind, table in (("counter", _COUNTERS), ("gauge", _GAUGES)):
        for name, (meaning, read) in table.items():
            yield plain_family(kind, name, meaning, ((at, read(one)) for at, one in models))
    failures = (
        (sorted([*at, ("reason", reason)]), count)
        for at, one in models
        for reason, count in _failures(one.model.statistics).items()
    )
    yield plain_family("counter", "nv_inference_request_failure", "Requests that failed", failures)


def _states(catalog: Catalog) -> Iterator[str]:
    """By name alone, since a model that failed to load has no version."""
    entries = [([("model", name)], entry) for name, entry in sorted(catalog.items())]
    ready = (
        (at, min((int(one.model.is_ready) for one in entry.versions.values()), default=0))
        for at, entry in entries
    )
    yield plain_family("gauge", "pyruntime_model_ready", "1 if the model can serve", ready)
    refused = ((at, 1 if entry.refused_reload else 0) for at, entry in entries)
    meaning = "1 if the model's last reload was refused"
    yield plain_family("gauge", "pyruntime_model_reload_refused", meaning, refused)


def _failures(counts: Statistics) -> dict[str, int]:
    by_reason = dict.fromkeys((*_FAILURE_REASONS.values(), "OTHER"), 0)
    for code, count in counts.failures.items():
        by_reason[_FAILURE_REASONS.get(code, "OTHER")] += count
    return by_reason


def _first_responses(models: _Models) -> Iterator[str]:
    for at, one in models:
        if (kept := one.model.statistics.first_response_ms) is not None:
            bounds = [*kept.bounds, math.inf]
            yield from histogram(_FIRST_RESPONSE, at, bounds, kept.counts, kept.sum)
