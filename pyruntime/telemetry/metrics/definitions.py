"""Every built-in metric, declared once: its type, name, help text and labels, and how to read it.

collector.py scrapes them in this order, and the manual's tables are generated from `METRICS`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Generic, TypeVar

from pyruntime._core import Engine, Histogram, Latency
from pyruntime.repository.catalog import Entry
from pyruntime.repository.loaded_version import LoadedVersion
from pyruntime.telemetry.metrics.hardware import GpuReading, HostReading

Source = TypeVar("Source")
# A summary is read as a Latency. None leaves the series out.
Value = float | Latency | Histogram | None


@dataclass(frozen=True)
class Metric(Generic[Source]):
    kind: str
    name: str
    help: str
    labels: tuple[str, ...]
    read: Callable[[Source], Value]
    setting: str  # the --metrics-config setting that turns it on, if it needs one


METRICS: dict[str, list[Metric[Any]]] = {}  # by section of the manual


class MetricGroup(Generic[Source]):
    """Metrics that have the same labels, and one series for each object of the same type."""

    def __init__(self, section: str, *labels: str) -> None:
        self.metrics: list[Metric[Source]] = []
        self._section = METRICS.setdefault(section, [])
        self._labels = labels

    def add(
        self, kind: str, name: str, help: str, read: Callable[[Source], Value], setting: str = ""
    ) -> None:
        self.metrics.append(Metric(kind, name, help, self._labels, read, setting))
        self._section.append(self.metrics[-1])

    def counter(self, name: str, help: str, read: Callable[[Source], Value]) -> None:
        self.add("counter", name, help, read)

    def gauge(self, name: str, help: str, read: Callable[[Source], Value]) -> None:
        self.add("gauge", name, help, read)


MODEL = MetricGroup[LoadedVersion]("Models", "model", "version")
MODEL.counter(
    "nv_inference_request_success",
    "Requests that succeeded",
    lambda v: v.model.statistics.success.count,
)
MODEL.counter(
    "nv_inference_count",
    "Rows that the model answered",
    lambda v: v.model.statistics.inference_count,
)
MODEL.counter(
    "nv_inference_exec_count", "Batches that ran", lambda v: v.model.statistics.execution_count
)
MODEL.counter(
    "pyruntime_copied_bytes_total",
    "Tensor bytes copied into or out of the model's workers",
    lambda v: v.model.statistics.copied_bytes,
)
MODEL.counter(
    "pyruntime_worker_restarts_total",
    "Workers that died and were replaced",
    lambda v: v.health.restarts,
)
MODEL.gauge(
    "nv_inference_pending_request_count",
    "Requests that are not yet with a worker",
    lambda v: v.model.waiting,
)
MODEL.gauge("nv_model_load_duration_secs", "Time that loading took", lambda v: v.load_seconds)
MODEL.gauge(
    "pyruntime_model_instances",
    "Workers that the model is meant to have",
    lambda v: v.health.instances,
)
MODEL.gauge("pyruntime_model_instances_running", "Workers that are up", lambda v: v.health.running)

FAILURES = MetricGroup[int]("Models", "model", "reason", "version")
FAILURES.counter("nv_inference_request_failure", "Requests that failed", int)

# These have no version, since a model that failed to load has none.
MODEL_STATE = MetricGroup[Entry]("Models", "model")
MODEL_STATE.gauge(
    "pyruntime_model_ready",
    "1 if the model can serve",
    lambda entry: min((int(v.model.is_ready) for v in entry.versions.values()), default=0),
)
MODEL_STATE.gauge(
    "pyruntime_model_reload_refused",
    "1 if the model's last reload was refused",
    lambda entry: 1 if entry.refused_reload else 0,
)

LATENCY = MetricGroup[LoadedVersion]("Latencies", "model", "version")


def _add_latency(field: str, pattern: str, spent: str, count_name: str = "") -> None:
    """Declares a counter and a summary for a field of Statistics, and for the cache a count too."""

    def latency(version: LoadedVersion) -> Latency | None:
        applies = not count_name or version.config.response_cache.enable
        return getattr(version.model.statistics, field) if applies else None

    def count(version: LoadedVersion) -> int | None:
        return None if (found := latency(version)) is None else found.count

    def total_us(version: LoadedVersion) -> int | None:
        return None if (found := latency(version)) is None else found.ns // 1000

    if count_name:
        LATENCY.counter(f"nv_cache_num_{count_name}_per_model", f"Cache {count_name}", count)
    help = f"Microseconds {spent}"
    LATENCY.add("counter", pattern.format("duration"), help, total_us, "counter_latencies")
    LATENCY.add("summary", pattern.format("summary"), help, latency, "summary_latencies")


_add_latency("success", "nv_inference_request_{}_us", "from arrival to answer")
_add_latency("queue", "nv_inference_queue_{}_us", "waiting for a worker")
_add_latency("compute_input", "nv_inference_compute_input_{}_us", "preparing inputs")
_add_latency("compute_infer", "nv_inference_compute_infer_{}_us", "running the model")
_add_latency("compute_output", "nv_inference_compute_output_{}_us", "handing over outputs")
_add_latency("cache_hit", "nv_cache_hit_{}_per_model", "on cache hits", "hits")
_add_latency("cache_miss", "nv_cache_miss_{}_per_model", "on cache misses", "misses")
FIRST_RESPONSE = "nv_inference_first_response_histogram_ms"
LATENCY.add(
    "histogram",
    FIRST_RESPONSE,
    "Milliseconds from arrival to the first response",
    lambda v: v.model.statistics.first_response_ms,
    "histogram_latencies",
)

GRAPH_STEP = MetricGroup[Mapping[str, int]]("Graphs", "model", "version", "node", "step")
GRAPH_STEP.counter(
    "pyruntime_graph_step_success_total",
    "Times that the step or branch ran and succeeded",
    lambda step: step["successes"],
)
GRAPH_STEP.counter(
    "pyruntime_graph_step_failure_total",
    "Times that the step or branch ran and failed",
    lambda step: step["failures"],
)
GRAPH_STEP.counter(
    "pyruntime_graph_step_duration_us_total",
    "Microseconds from the step's start to its answer",
    lambda step: step["ns"] // 1000,
)


# The backlog, and the joins that gave up: the pipeline's own, and those that feed it.
PIPELINE = MetricGroup[tuple[int, int, int]]("Graphs", "model", "version")
PIPELINE.gauge(
    "pyruntime_graph_backlog", "Answered requests whose side steps are under way", itemgetter(0)
)
PIPELINE.counter(
    "pyruntime_graph_dropped_total", "Side joins that gave up at joinWindowMs", itemgetter(1)
)
PIPELINE.counter(
    "pyruntime_graph_feed_dropped_total", "Joins of spec.input that gave up likewise", itemgetter(2)
)

GRAPH_REFUSALS = MetricGroup[int]("Graphs", "model", "version")
GRAPH_REFUSALS.counter(
    "pyruntime_graph_refused_total", "Requests refused because of a full backlog", int
)

MEMORY_LIMIT = MetricGroup[Engine]("Overload")
MEMORY_LIMIT.gauge(
    "pyruntime_waiting_limit_bytes", "The most that may wait", lambda e: e.max_waiting_bytes
)
MEMORY_LIMIT.gauge(
    "pyruntime_waiting_bytes", "Requests, tensors and answers", lambda e: e.waiting_bytes
)

MODEL_QUOTA = MetricGroup[int]("Overload", "model", "version")
MODEL_QUOTA.gauge("pyruntime_model_waiting_bytes", "The model's part of what waits", int)

REFUSALS = MetricGroup[int]("Overload", "model", "version")
REFUSALS.counter("pyruntime_overload_refusals_total", "Requests that found no room to wait", int)

POOL = MetricGroup[tuple[int, int, int]]("Server and host")  # reads `Engine.host_pool`
POOL.gauge("pyruntime_pool_limit_bytes", "The most the pool may hold", itemgetter(0))
POOL.gauge("pyruntime_pool_resident_bytes", "What the pool holds", itemgetter(1))
POOL.gauge("pyruntime_pool_leased_bytes", "What tensors are using", itemgetter(2))

HOST = MetricGroup[HostReading]("Server and host")
HOST.gauge("nv_cpu_utilization", "The host's load, from 0 to 1", lambda host: host.utilization)
HOST.gauge("nv_cpu_memory_total_bytes", "The host's memory", lambda host: host.total_bytes)
HOST.gauge("nv_cpu_memory_used_bytes", "The host's memory that is in use", lambda h: h.used_bytes)

GPU = MetricGroup[GpuReading]("GPUs", "gpu_uuid")
GPU.gauge("nv_gpu_utilization", "The GPU's load, from 0 to 1", lambda gpu: gpu.utilization)
GPU.gauge("nv_gpu_memory_total_bytes", "The GPU's memory", lambda gpu: gpu.total_bytes)
GPU.gauge("nv_gpu_memory_used_bytes", "The GPU's memory that is in use", lambda gpu: gpu.used_bytes)
GPU.gauge("nv_gpu_power_usage", "Watts that the GPU draws", lambda gpu: gpu.watts)
GPU.gauge("nv_gpu_power_limit", "Watts that the GPU may draw", lambda gpu: gpu.limit_watts)
GPU.counter("nv_energy_consumption", "Joules since the server started", lambda gpu: gpu.joules)

# The next two read the rows of `_core.device_pools`, and `_core.pinned_pool`.
CUDA_POOL = MetricGroup[tuple[int, int, int]]("GPUs", "device")
CUDA_POOL.gauge(
    "pyruntime_cuda_pool_limit_bytes", "The most the pool may hold on a GPU", itemgetter(0)
)
CUDA_POOL.gauge("pyruntime_cuda_pool_resident_bytes", "What the pool holds on a GPU", itemgetter(1))
CUDA_POOL.gauge(
    "pyruntime_cuda_pool_leased_bytes", "What tensors are using on a GPU", itemgetter(2)
)

PINNED_POOL = MetricGroup[tuple[int, int]]("GPUs")
PINNED_POOL.gauge(
    "nv_pinned_memory_pool_total_bytes", "The most host memory that may be pinned", itemgetter(0)
)
PINNED_POOL.gauge(
    "nv_pinned_memory_pool_used_bytes", "The host memory that is pinned", itemgetter(1)
)

TRACING = MetricGroup[int]("Server and host")
TRACING.counter(
    "pyruntime_traces_dropped_total", "Traces that came faster than they were written", int
)
