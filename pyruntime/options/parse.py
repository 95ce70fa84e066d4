"""From flags to Options, with the rules that relate one flag to another."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from pyruntime.options import platforms, protection, settings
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
from pyruntime.options.flags import FLAGS, Status
from pyruntime.options.given import Given, UsageError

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
    given = Given(sys.argv[1:] if argv is None else argv)
    try:
        return options_of(given, environment)
    except UsageError as error:
        given.parser.error(str(error))


def options_of(given: Given, environment: Mapping[str, str]) -> Options:
    """Raises UsageError."""
    sagemaker = platforms.sagemaker_options(given, environment)
    vertex_ai = platforms.vertex_ai_options(given, environment)
    addresses = _addresses(given)
    return Options(
        repository=_repository(given),
        http=addresses.get("http"),
        grpc=addresses.get("grpc"),
        metrics=addresses.get("metrics"),
        sagemaker=addresses.get("sagemaker"),
        vertex_ai=addresses.get("vertex-ai"),
        gpus=GpuOptions(
            dict(given.all("cuda-memory-pool-byte-size")),
            **given.fields(pinned_bytes="pinned-memory-pool-byte-size"),
        ),
        pipelines=PipelineOptions(
            **given.fields(
                max_backlog="pipeline-max-backlog",
                results_count="pipeline-results-count",
                results_bytes="pipeline-results-byte-size",
            )
        ),
        kafka=_kafka(given),
        grpc_keepalive=_keepalive(given),
        log=LogOptions(
            **given.fields(
                file="log-file",
                info="log-info",
                warning="log-warning",
                error="log-error",
                verbose_level="log-verbose",
                format="log-format",
            )
        ),
        metrics_config=settings.metrics_options(given),
        sagemaker_config=sagemaker,
        vertex_ai_config=vertex_ai,
        trace=settings.trace_options(given),
        cache_bytes=settings.cache_bytes(given),
        without_effect=_without_effect(given),  # after the settings above have been read
        **given.fields(
            server_id="id",
            exits_on_error="exit-on-error",
            exit_delay_s="exit-delay-secs",
            exit_timeout_s="exit-timeout-secs",
            has_strict_readiness="strict-readiness",
            allows_client_shm="allow-client-shm",
            http_forward_pattern="http-header-forward-pattern",
            grpc_forward_pattern="grpc-header-forward-pattern",
            http_max_input_bytes="http-max-input-size",
            grpc_compression_level="grpc-infer-response-compression-level",
            grpc_transport="grpc-transport",
            pool_bytes="pool-byte-size",
            max_waiting_bytes="max-waiting-bytes",
        ),
        **_waking(given),
    )


def _keepalive(given: Given) -> KeepaliveOptions:
    chosen = given.fields(
        time_ms="grpc-keepalive-time",
        timeout_ms="grpc-keepalive-timeout",
        permits_without_calls="grpc-keepalive-permit-without-calls",
        max_pings_without_data="grpc-http2-max-pings-without-data",
        min_ping_interval_ms="grpc-http2-min-recv-ping-interval-without-data",
        max_ping_strikes="grpc-http2-max-ping-strikes",
        max_age_ms="grpc-max-connection-age",
        max_age_grace_ms="grpc-max-connection-age-grace",
    )
    if "min_ping_interval_ms" in chosen:
        chosen.setdefault("max_ping_strikes", 2)
    if given.last("grpc-transport") == "grpcio":  # TCP does not probe its idle connections
        chosen.setdefault("permits_without_calls", True)
    return KeepaliveOptions(**chosen)


def _waking(given: Given) -> dict[str, Any]:
    """A server that spins is faster on a core of its own, where its caches stay warm."""
    chosen = given.fields(hands_off="cpu-handoff", spin_us="spin-us")
    return {"hands_off": not chosen.get("spin_us")} | chosen


def _without_effect(given: Given) -> tuple[str, ...]:
    """Refuses the flags that cannot be passed over."""
    # Triton's SageMaker script always asks for namespaces, and one repository is one namespace.
    is_one_namespace = given.last("allow-sagemaker") and len(given.all("model-repository")) <= 1
    names = []
    for flag in FLAGS:
        if flag.status is Status.REFUSED and given.last(flag.name):
            if not (flag.name == "model-namespacing" and is_one_namespace):
                raise UsageError(f"--{flag.name} is refused: {flag.note}")
            names.append(f"--{flag.name}")
        elif flag.status is Status.NO_EFFECT and given.all(flag.name):
            names.append(f"--{flag.name}")
    return tuple(dict.fromkeys(names + protection.unread_files(given) + given.harmless_settings))


def _repository(given: Given) -> RepositoryOptions:
    # SageMaker's multi-model API brings its own models.
    sources = ("model-repository", "graph", "graph-json", "allow-sagemaker")
    if not any(map(given.last, sources)):
        raise UsageError("--model-repository is required, unless --graph or --graph-json is given")
    mode = ControlMode(given.last("model-control-mode", "none"))
    models = tuple(dict.fromkeys(given.all("load-model")))
    if models and mode is not ControlMode.EXPLICIT:
        raise UsageError("--load-model needs --model-control-mode=explicit")
    if "*" in models and len(models) > 1:
        raise UsageError("--load-model=* loads every model, so it must be the only --load-model")
    loads = given.last("model-load-thread-count")
    is_strict = given.last("disable-auto-complete-config") or given.last("strict-model-config")
    runs = dict.fromkeys(given.all("fuse-steps"))
    return RepositoryOptions(
        locations=tuple(dict.fromkeys(given.all("model-repository"))),
        graph_paths=tuple(dict.fromkeys(given.all("graph"))),
        graph_json=given.last("graph-json"),
        control_mode=mode,
        startup_models=models,
        completes_configs=not is_strict,
        load_concurrency=None if loads is None else max(1, loads),
        default_max_batch_sizes=settings.default_max_batch_sizes(given),
        fused_steps={name: tuple(run for of, run in runs if of == name) for name, _ in runs},
        **given.fields(
            poll_s="repository-poll-secs",
            load_retries="model-load-retry-count",
            auto_uses_gpus="auto-use-gpus",
            allows_upload="allow-model-upload",
            config_name="model-config-name",
        ),
    )


def _kafka(given: Given) -> KafkaOptions | None:
    flags = {
        "bootstrap_servers": "kafka-bootstrap-servers",
        "properties_path": "kafka-properties",
        "topic_prefix": "kafka-topic-prefix",
        "namespace": "kafka-namespace",
        "consumer_group": "kafka-consumer-group",
        "carries_steps": "kafka-steps",
        "max_in_flight": "kafka-max-in-flight",
        "step_timeout_s": "kafka-step-timeout-secs",
    }
    if given.all("kafka-bootstrap-servers"):
        return KafkaOptions(**given.fields(**flags))
    if name := next(filter(given.last, flags.values()), None):
        raise UsageError(f"--{name} needs --kafka-bootstrap-servers")
    return None


def _addresses(given: Given) -> dict[str, Address]:
    endpoints = ENDPOINTS | ({"http": (_ROUTER_PORT, True)} if given.all("graph-json") else {})
    addresses = {
        name: Address(
            name,
            given.last(f"{name}-address", LOOPBACK),
            given.last(f"{name}-port", port),
            name in ("http", "grpc") and given.last(f"reuse-{name}-port", False),
            protection.tls(given, name),
            protection.restrictions(given, name),
            tuple(given.all("http-allowed-host")),
        )
        for name, (port, is_on) in endpoints.items()
        if given.last(f"allow-{name}", is_on)
    }
    for one, other in itertools.combinations(addresses.values(), 2):
        if one.port != 0 and (one.host, one.port) == (other.host, other.port):
            both = f"--{one.endpoint}-port and --{other.endpoint}-port"
            raise UsageError(f"{both} are both {one.port}; each endpoint needs its own")
    safe = given.last("sagemaker-safe-port-range")
    if safe and "sagemaker" in addresses:
        for name, address in addresses.items():
            if name != "sagemaker" and address.port not in safe:
                raise UsageError(
                    f"--{name}-port is {address.port}, outside --sagemaker-safe-port-range; "
                    f"choose one from {safe[0]} to {safe[-1]}, or pass --allow-{name}=false"
                )
    return addresses
