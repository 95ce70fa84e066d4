"""Prometheus metrics, read from the core when they are scraped."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CollectorRegistry, Metric
from prometheus_client.registry import Collector

from pyruntime._core import Code, Engine, Statistics
from pyruntime.repository.catalog import Catalog

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_COUNTERS: dict[str, tuple[str, Callable[[Statistics], int]]] = {
    "nv_inference_request_success": ("Requests that succeeded", lambda s: s.success.count),
    "nv_inference_count": ("Rows in the requests that succeeded", lambda s: s.inference_count),
    "nv_inference_exec_count": ("Batches that ran", lambda s: s.execution_count),
    "nv_inference_request_duration_us": (
        "Time from arrival to answer",
        lambda s: s.success.ns // 1000,
    ),
    "nv_inference_queue_duration_us": ("Time waiting for a worker", lambda s: s.queue.ns // 1000),
    "nv_inference_compute_input_duration_us": (
        "Time preparing inputs",
        lambda s: s.compute_input.ns // 1000,
    ),
    "nv_inference_compute_infer_duration_us": (
        "Time running the model",
        lambda s: s.compute_infer.ns // 1000,
    ),
    "nv_inference_compute_output_duration_us": (
        "Time handing over outputs",
        lambda s: s.compute_output.ns // 1000,
    ),
    "pyruntime_copied_bytes_total": (
        "Tensor bytes copied into or out of the model's workers",
        lambda s: s.copied_bytes,
    ),
}

_FAILURE_REASONS = {
    Code.UNAVAILABLE: "REJECTED",
    Code.DEADLINE_EXCEEDED: "REJECTED",
    Code.CANCELLED: "CANCELED",
    Code.INTERNAL: "BACKEND",
    Code.UNKNOWN: "BACKEND",
}


def scrape(engine: Engine, catalog: Catalog) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(engine, catalog))
    # The library declares every counter as NAME_total, and Triton's names have no such ending.
    return re.sub(rb"(?m)^(# \w+ nv_\w+)_total ", rb"\1 ", generate_latest(registry))


class _Snapshot(Collector):
    def __init__(self, engine: Engine, catalog: Catalog) -> None:
        self._engine = engine
        self._models = [
            ({"model": name, "version": str(number)}, version, version.model.statistics)
            for name, entry in sorted(catalog.items())
            for number, version in sorted(entry.versions.items())
        ]

    def collect(self) -> Iterator[Metric]:
        models, engine = self._models, self._engine
        for name, (meaning, read) in _COUNTERS.items():
            yield _family(
                "counter", name, meaning, [(at, read(counts)) for at, _, counts in models]
            )
        yield _family(
            "counter",
            "nv_inference_request_failure",
            "Requests that failed",
            [
                (at | {"reason": reason}, count)
                for at, _, counts in models
                for reason, count in _failures(counts).items()
            ],
        )
        yield _family(
            "gauge",
            "nv_inference_pending_request_count",
            "Requests that are not yet with a worker",
            [(at, version.model.waiting) for at, version, _ in models],
        )
        yield _family(
            "counter",
            "pyruntime_worker_restarts_total",
            "Workers that died and were replaced",
            [(at, version.restarts) for at, version, _ in models],
        )
        for part, meaning, size in (
            ("limit", "The most that the pool may hold", engine.pool_limit_bytes),
            ("resident", "Memory that the pool holds, free or not", engine.pool_resident_bytes),
            ("leased", "Pool memory that tensors are using", engine.pool_leased_bytes),
        ):
            yield _family("gauge", f"pyruntime_pool_{part}_bytes", meaning, [({}, size)])


def _failures(counts: Statistics) -> dict[str, int]:
    by_reason = dict.fromkeys((*_FAILURE_REASONS.values(), "OTHER"), 0)
    for code, count in counts.failures.items():
        by_reason[_FAILURE_REASONS.get(code, "OTHER")] += count
    return by_reason


def _family(
    kind: str, name: str, meaning: str, samples: list[tuple[dict[str, str], int]]
) -> Metric:
    family = Metric(name.removesuffix("_total"), meaning, kind)
    for labels, value in samples:
        family.add_sample(name, labels, value)
    return family
