"""Reads --metrics-config, --trace-config, --cache-config and --backend-config.

Each holds settings of its own, and some settings also have an older flag.
"""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from pyruntime.options import values
from pyruntime.options.fields import MetricsOptions, TraceOptions
from pyruntime.options.flag_parser import ParsedFlags, Reader, UsageError, read_as

# From a setting to its field and its reader.
_Table = dict[str, tuple[str, Reader]]

_METRICS: _Table = {
    "counter_latencies": ("counter_latencies", values.boolean),
    "histogram_latencies": ("histogram_latencies", values.boolean),
    "summary_latencies": ("summary_latencies", values.boolean),
    "summary_quantiles": ("summary_quantiles", values.quantiles),
}
_TRACE: _Table = {
    "mode": ("mode", values.choice("triton", "opentelemetry")),
    "level": ("levels", values.trace_level),
    "rate": ("rate", values.integer()),
    "count": ("count", values.integer(-1)),
    "triton,file": ("file", str),
    "triton,log-frequency": ("log_frequency", values.integer()),
    "opentelemetry,url": ("url", str),
    "opentelemetry,resource": ("resource", values.attribute),
    "opentelemetry,bsp_max_queue_size": ("bsp_max_queue_size", values.integer(1)),
    "opentelemetry,bsp_schedule_delay": ("bsp_schedule_delay_ms", values.integer(1)),
    "opentelemetry,bsp_max_export_batch_size": ("bsp_max_export_batch_size", values.integer(1)),
}
_CACHE: _Table = {"local,size": ("size", values.byte_size)}
# Triton's settings that only tune, or size what does not exist here. No answer depends on them.
_IGNORED = {
    "backend-config": (
        "*backend-directory",
        "*min-compute-capability",
        "triton-backend-memory-tracker",
        "python,shm-*",
        "python,stub-timeout-seconds",
        "python,thread-pool-size",
        "onnxruntime,enable-global-threadpool",
        "onnxruntime,*_op_thread_count",
        "tensorflow,version",
        "tensorflow,allow-soft-placement",
        "tensorflow,gpu-memory-fraction",
        "tensorrt,coalesce-request-input",
        "tensorrt,execution-policy",
    ),
    "cache-config": ("redis,*",),
}


def metrics_options(flags: ParsedFlags) -> MetricsOptions:
    fields = dict(_settings(flags, "metrics-config", _METRICS))
    fields |= flags.fields(MetricsOptions)
    if not flags.last("allow-metrics", True):
        fields["has_gpu"] = False  # nobody would see the readings
    return MetricsOptions(**fields)


def trace_options(flags: ParsedFlags) -> TraceOptions:
    older = ("file", "rate", "count", "log-frequency")  # each has a flag, as in --trace-file
    fields = {name.replace("-", "_"): one for name in older for one in flags.all(f"trace-{name}")}
    levels = list(flags.all("trace-level"))
    resource = []
    for field, value in _settings(flags, "trace-config", _TRACE):
        if field == "levels":
            levels.append(value)
        elif field == "resource":
            resource.append(value)
        else:
            fields[field] = value
    unique_levels = () if "OFF" in levels else tuple(dict.fromkeys(levels))
    return TraceOptions(levels=unique_levels, resource=dict(resource), **fields)


def cache_bytes(flags: ParsedFlags) -> int:
    if flags.all("cache-config") and flags.all("response-cache-byte-size"):
        raise UsageError("--response-cache-byte-size is an older --cache-config; give only one")
    sizes = [size for _, size in _settings(flags, "cache-config", _CACHE)]
    size: int = sizes[-1] if sizes else flags.last("response-cache-byte-size", 0)
    return size


def default_max_batch_sizes(flags: ParsedFlags) -> dict[str, int]:
    table: _Table = {
        setting.key: (setting.group, values.integer())
        for setting in flags.all("backend-config")
        if setting.name == "default-max-batch-size"
    }
    return dict(_settings(flags, "backend-config", table))


def _settings(flags: ParsedFlags, flag: str, table: _Table) -> Iterator[tuple[str, Any]]:
    """Fields and values. Triton ignores a setting that it does not know; we refuse it."""
    for setting in flags.all(flag):
        source = f"--{flag}={setting.key}"  # without the value, which may be a password
        if setting.key in table:
            field, read = table[setting.key]
            yield field, read_as(source, read, setting.value)
        elif any(fnmatchcase(setting.key, one) for one in _IGNORED.get(flag, ())):
            flags.ignored_settings.append(source)
        else:
            known = ", ".join(table) if flag != "backend-config" else "default-max-batch-size"
            raise UsageError(f"{source} is not a setting here; those that are: {known}")
