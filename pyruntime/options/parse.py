"""From flags to Options, with the rules that relate one flag to another."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence

from pyruntime.options import settings
from pyruntime.options.fields import (
    LOOPBACK,
    Address,
    ControlMode,
    LogOptions,
    Options,
    RepositoryOptions,
)
from pyruntime.options.flags import FLAGS, Status
from pyruntime.options.given import Given, UsageError

# Each endpoint's port, and whether it is on by default.
_ENDPOINTS = {
    "http": (8000, True),
    "grpc": (8001, True),
    "metrics": (8002, True),
    "sagemaker": (8080, False),
    "vertex-ai": (8080, False),
}


def parse_options(argv: Sequence[str] | None = None) -> Options:
    """Exits with a usage message if the flags are wrong."""
    given = Given(sys.argv[1:] if argv is None else argv)
    try:
        return _options(given)
    except UsageError as error:
        given.parser.error(str(error))


def _options(given: Given) -> Options:
    for flag in FLAGS:
        if flag.status is Status.REFUSED and given.last(flag.name):
            raise UsageError(f"--{flag.name} is refused: {flag.note}")
    addresses = _addresses(given)
    return Options(
        repository=_repository(given),
        http=addresses.get("http"),
        grpc=addresses.get("grpc"),
        metrics=addresses.get("metrics"),
        sagemaker=addresses.get("sagemaker"),
        vertex_ai=addresses.get("vertex-ai"),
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
        trace=settings.trace_options(given),
        cache_bytes=settings.cache_bytes(given),
        without_effect=tuple(dict.fromkeys(given.without_effect)),  # those above add to it
        **given.fields(
            server_id="id",
            exits_on_error="exit-on-error",
            exit_timeout_s="exit-timeout-secs",
            has_strict_readiness="strict-readiness",
            allows_client_shm="allow-client-shm",
            http_forward_pattern="http-header-forward-pattern",
            grpc_forward_pattern="grpc-header-forward-pattern",
            http_max_input_bytes="http-max-input-size",
            grpc_compression_level="grpc-infer-response-compression-level",
            grpc_transport="grpc-transport",
            vertex_ai_default_model="vertex-ai-default-model",
            pool_bytes="pool-byte-size",
            hands_off="cpu-handoff",
        ),
    )


def _repository(given: Given) -> RepositoryOptions:
    if not given.all("model-repository"):
        raise UsageError("--model-repository is required")
    mode = ControlMode(given.last("model-control-mode", "none"))
    models = tuple(dict.fromkeys(given.all("load-model")))
    if models and mode is not ControlMode.EXPLICIT:
        raise UsageError("--load-model needs --model-control-mode=explicit")
    if "*" in models and len(models) > 1:
        raise UsageError("--load-model=* loads every model, so it must be the only --load-model")
    is_strict = given.last("disable-auto-complete-config") or given.last("strict-model-config")
    return RepositoryOptions(
        locations=tuple(dict.fromkeys(given.all("model-repository"))),
        control_mode=mode,
        startup_models=models,
        completes_configs=not is_strict,
        load_concurrency=max(1, given.last("model-load-thread-count"))
        if given.all("model-load-thread-count")
        else None,
        default_max_batch_sizes=settings.default_max_batch_sizes(given),
        **given.fields(
            poll_s="repository-poll-secs",
            allows_upload="allow-model-upload",
            config_name="model-config-name",
        ),
    )


def _addresses(given: Given) -> dict[str, Address]:
    addresses = {
        name: Address(
            name,
            given.last(f"{name}-address", LOOPBACK),
            given.last(f"{name}-port", port),
            name in ("http", "grpc") and given.last(f"reuse-{name}-port", False),
        )
        for name, (port, is_on) in _ENDPOINTS.items()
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
