"""Turns the command line into Options, and applies the rules that relate one flag to another."""

import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from pyruntime.options import access, platforms, values
from pyruntime.options.fields import (
    LOOPBACK,
    Address,
    ControlMode,
    GpuOptions,
    KafkaOptions,
    KeepaliveOptions,
    LogOptions,
    MetricsOptions,
    Options,
    PipelineOptions,
    RepositoryOptions,
    TraceOptions,
)
from pyruntime.options.flag_parser import ParsedFlags, Reader, Status, UsageError, flags_of, read_as
from pyruntime.options.flags import FLAGS

# Each endpoint's port, and whether it is on by default.
ENDPOINTS = {
    "http": (8000, True),
    "grpc": (8001, True),
    "metrics": (8002, True),
    "sagemaker": (8080, False),
    "vertex-ai": (8080, False),
}
_ROUTER_PORT = 8080  # KServe's

# The settings of a --*-config flag, each with its field and its reader.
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


def parse_options(
    argv: Sequence[str] | None = None, environment: Mapping[str, str] = os.environ
) -> Options:
    """Exits with a usage message if the flags are wrong."""
    flags = ParsedFlags(FLAGS)
    flags.parse(sys.argv[1:] if argv is None else argv)
    try:
        return resolve_options(flags, environment)
    except UsageError as error:
        flags.parser.error(str(error))


def resolve_options(flags: ParsedFlags, environment: Mapping[str, str]) -> Options:
    """Raises UsageError."""
    sagemaker = platforms.sagemaker_options(flags, environment)
    vertex_ai = platforms.vertex_ai_options(flags, environment)
    addresses = _addresses(flags)
    return Options(
        repository=_repository(flags),
        http=addresses.get("http"),
        grpc=addresses.get("grpc"),
        metrics=addresses.get("metrics"),
        sagemaker=addresses.get("sagemaker"),
        vertex_ai=addresses.get("vertex-ai"),
        gpus=GpuOptions(dict(flags.all("cuda-memory-pool-byte-size")), **flags.fields(GpuOptions)),
        pipelines=PipelineOptions(**flags.fields(PipelineOptions)),
        kafka=_kafka(flags),
        grpc_keepalive=_keepalive(flags),
        log=LogOptions(**flags.fields(LogOptions)),
        metrics_config=_metrics_options(flags),
        sagemaker_config=sagemaker,
        vertex_ai_config=vertex_ai,
        trace=_trace_options(flags),
        cache_bytes=_cache_bytes(flags),
        without_effect=_without_effect(flags),  # after the settings above have been read
        **flags.fields(Options),
    )


def _keepalive(flags: ParsedFlags) -> KeepaliveOptions:
    chosen = flags.fields(KeepaliveOptions)
    if "min_ping_interval_ms" in chosen:
        chosen.setdefault("max_ping_strikes", 2)
    if flags.last("grpc-transport") == "grpcio":  # TCP does not probe its idle connections
        chosen.setdefault("permits_without_calls", True)
    return KeepaliveOptions(**chosen)


def _without_effect(flags: ParsedFlags) -> tuple[str, ...]:
    """The flags and settings that are ignored. Raises UsageError for one that cannot be."""
    # Triton's SageMaker script always asks for namespaces, and one repository is one namespace.
    is_one_namespace = flags.last("allow-sagemaker") and len(flags.all("model-repository")) <= 1
    names = []
    for flag in FLAGS:
        if flag.status is Status.REFUSED and flags.last(flag.name):
            if not (flag.name == "model-namespacing" and is_one_namespace):
                raise UsageError(f"--{flag.name} is refused: {flag.note}")
            names.append(f"--{flag.name}")
        elif flag.status is Status.NO_EFFECT and flags.all(flag.name):
            names.append(f"--{flag.name}")
    return tuple(dict.fromkeys(names + access.unused_tls_flags(flags) + flags.ignored_settings))


def _repository(flags: ParsedFlags) -> RepositoryOptions:
    # SageMaker's multi-model API brings its own models.
    sources = ("model-repository", "graph", "graph-json", "allow-sagemaker")
    if not any(map(flags.last, sources)):
        raise UsageError("--model-repository is required, unless --graph or --graph-json is given")
    mode = ControlMode(flags.last("model-control-mode", "none"))
    models = tuple(dict.fromkeys(flags.all("load-model")))
    if models and mode is not ControlMode.EXPLICIT:
        raise UsageError("--load-model needs --model-control-mode=explicit")
    if "*" in models and len(models) > 1:
        raise UsageError("--load-model=* loads every model, so it must be the only --load-model")
    loads = flags.last("model-load-thread-count")
    is_strict = flags.last("disable-auto-complete-config") or flags.last("strict-model-config")
    chains = dict.fromkeys(flags.all("fuse-steps"))
    return RepositoryOptions(
        locations=tuple(dict.fromkeys(flags.all("model-repository"))),
        graph_paths=tuple(dict.fromkeys(flags.all("graph"))),
        control_mode=mode,
        startup_models=models,
        completes_configs=not is_strict,
        load_concurrency=None if loads is None else max(1, loads),
        default_max_batch_sizes=_default_max_batch_sizes(flags),
        fused_steps={name: tuple(run for key, run in chains if key == name) for name, _ in chains},
        **flags.fields(RepositoryOptions),
    )


def _kafka(flags: ParsedFlags) -> KafkaOptions | None:
    if flags.all("kafka-bootstrap-servers"):
        return KafkaOptions(**flags.fields(KafkaOptions))
    for flag in flags_of(KafkaOptions).values():
        if flags.last(flag.name):
            raise UsageError(f"--{flag.name} needs --kafka-bootstrap-servers")
    return None


def _addresses(flags: ParsedFlags) -> dict[str, Address]:
    endpoints = ENDPOINTS | ({"http": (_ROUTER_PORT, True)} if flags.all("graph-json") else {})
    addresses = {
        name: Address(
            name,
            flags.last(f"{name}-address", LOOPBACK),
            flags.last(f"{name}-port", port),
            name in ("http", "grpc") and flags.last(f"reuse-{name}-port", False),
            access.tls(flags, name),
            access.restrictions(flags, name),
            tuple(flags.all("http-allowed-host")),
        )
        for name, (port, is_on) in endpoints.items()
        if flags.last(f"allow-{name}", is_on)
    }
    for one, other in itertools.combinations(addresses.values(), 2):
        if one.port != 0 and (one.host, one.port) == (other.host, other.port):
            both = f"--{one.endpoint}-port and --{other.endpoint}-port"
            raise UsageError(f"{both} are both {one.port}; each endpoint needs its own")
    safe = flags.last("sagemaker-safe-port-range")
    if safe and "sagemaker" in addresses:
        for name, address in addresses.items():
            if name != "sagemaker" and address.port not in safe:
                raise UsageError(
                    f"--{name}-port is {address.port}, outside --sagemaker-safe-port-range; "
                    f"choose one from {safe[0]} to {safe[-1]}, or pass --allow-{name}=false"
                )
    return addresses


def _metrics_options(flags: ParsedFlags) -> MetricsOptions:
    fields = dict(_settings(flags, "metrics-config", _METRICS)) | flags.fields(MetricsOptions)
    if not flags.last("allow-metrics", True):
        fields["has_gpu"] = False  # nobody would see the readings
    return MetricsOptions(**fields)


def _trace_options(flags: ParsedFlags) -> TraceOptions:
    older = ("file", "rate", "count", "log-frequency")  # each has a flag, as in --trace-file
    fields = {name.replace("-", "_"): one for name in older for one in flags.all(f"trace-{name}")}
    settings = list(_settings(flags, "trace-config", _TRACE))
    levels = flags.all("trace-level") + [value for field, value in settings if field == "levels"]
    resource = dict(value for field, value in settings if field == "resource")
    unique_levels = () if "OFF" in levels else tuple(dict.fromkeys(levels))
    fields |= dict(settings, levels=unique_levels, resource=resource)
    return TraceOptions(**fields)


def _cache_bytes(flags: ParsedFlags) -> int:
    if flags.all("cache-config") and flags.all("response-cache-byte-size"):
        raise UsageError("--response-cache-byte-size is an older --cache-config; give only one")
    sizes = dict(_settings(flags, "cache-config", _CACHE))
    return int(sizes.get("size", flags.last("response-cache-byte-size", 0)))


def _default_max_batch_sizes(flags: ParsedFlags) -> dict[str, int]:
    table: _Table = {}
    for key, _ in flags.all("backend-config"):
        backend, _, name = key.rpartition(",")
        if name == "default-max-batch-size":
            table[key] = (backend, values.integer())
    return dict(_settings(flags, "backend-config", table))


def _settings(flags: ParsedFlags, flag: str, table: _Table) -> Iterator[tuple[str, Any]]:
    """Fields and values. Triton ignores a setting that it does not know; we refuse it."""
    for key, text in flags.all(flag):
        source = f"--{flag}={key}"  # without the value, which may be a password
        if key in table:
            field, read = table[key]
            yield field, read_as(source, read, text)
        elif any(fnmatchcase(key, one) for one in _IGNORED.get(flag, ())):
            flags.ignored_settings.append(source)
        else:
            known = ", ".join(table) if flag != "backend-config" else "default-max-batch-size"
            raise UsageError(f"{source} is not a setting here; those that are: {known}")
