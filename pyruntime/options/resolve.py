"""Turns the command line into Options, and applies the rules that relate one flag to another."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Mapping, Sequence

from pyruntime.options import access, config_flags, platforms
from pyruntime.options.fields import (
    LOOPBACK,
    Address,
    ControlMode,
    GpuOptions,
    KafkaOptions,
    KeepaliveOptions,
    LogOptions,
    Options,
    PipelineOptions,
    RepositoryOptions,
)
from pyruntime.options.flag_parser import ParsedFlags, Status, UsageError, flags_of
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
    # A server that spins is faster on a core of its own, where its caches stay warm.
    flags.set_default("cpu-handoff", not flags.last("spin-us"))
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
        metrics_config=config_flags.metrics_options(flags),
        sagemaker_config=sagemaker,
        vertex_ai_config=vertex_ai,
        trace=config_flags.trace_options(flags),
        cache_bytes=config_flags.cache_bytes(flags),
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
        default_max_batch_sizes=config_flags.default_max_batch_sizes(flags),
        fused_steps={name: tuple(one for of, one in chains if of == name) for name, _ in chains},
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
