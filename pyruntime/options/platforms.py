"""Reads SageMaker's and Vertex AI's environment variables, as defaults for the flags."""

from __future__ import annotations

from collections.abc import Mapping

from pyruntime.options import values
from pyruntime.options.fields import SageMakerOptions, VertexAiOptions
from pyruntime.options.flag_parser import ParsedFlags, UsageError, read_as

_EVERY_INTERFACE = "0.0.0.0"
_SAGEMAKER_REPOSITORY = "/opt/ml/model"
# SageMaker sets these itself, where the SAGEMAKER_TRITON_ ones come from the user.
_SAGEMAKER_OWN = ("SAGEMAKER_BIND_TO_PORT", "SAGEMAKER_SAFE_PORT_RANGE")
# Each of these flags has a variable: SAGEMAKER_TRITON_, then its name in capitals.
_SAGEMAKER_FLAGS = (
    "allow-grpc",
    "allow-metrics",
    "grpc-port",
    "metrics-port",
    "log-verbose",
    "log-info",
    "log-warning",
    "log-error",
)


def sagemaker_options(flags: ParsedFlags, environment: Mapping[str, str]) -> SageMakerOptions:
    """With no --model-repository, this also does the work of Triton's `serve` script."""
    if not flags.last("allow-sagemaker"):
        return SageMakerOptions()

    def variable(name: str, *choices: str) -> str:
        text = environment.get(name, "")
        return read_as(name, values.choice(*choices), text) if text else ""

    is_multi_model = environment.get("SAGEMAKER_MULTI_MODEL") == "true"
    model = environment.get("SAGEMAKER_TRITON_DEFAULT_MODEL_NAME", "")
    is_entry_point = not flags.all("model-repository")
    if is_entry_point:
        _apply_container_defaults(flags, environment, is_multi_model, model)
    flags.set_default_from("sagemaker-port", "SAGEMAKER_BIND_TO_PORT", environment)
    for flag in _SAGEMAKER_FLAGS:
        name = f"SAGEMAKER_TRITON_{flag.upper().replace('-', '_')}"
        flags.set_default_from(flag, name, environment)
    if is_entry_point:
        for flag in ("allow-http", "allow-grpc", "allow-metrics"):
            flags.set_default(flag, False)
    if is_multi_model:
        flags.set_default("model-control-mode", "explicit")
    if any(map(environment.get, _SAGEMAKER_OWN)):
        flags.set_default("sagemaker-address", _EVERY_INTERFACE)
        flags.set_default("sagemaker-use-ssl", False)  # the platform calls in plain text
    ping_mode = variable("SAGEMAKER_TRITON_OVERRIDE_PING_MODE", "ready", "live")
    ping_mode = ping_mode or variable("SAGEMAKER_TRITON_PING_MODE", "ready", "live")
    action = variable("SAGEMAKER_TRITON_INFERENCE_TYPE", "infer", "generate", "generate_stream")
    return SageMakerOptions(
        default_model=model,
        needs_default_model=is_entry_point and not is_multi_model,
        ping_mode=ping_mode or ("live" if is_multi_model else "ready"),
        inference_type=action or "infer",
    )


def _apply_container_defaults(
    flags: ParsedFlags, environment: Mapping[str, str], is_multi_model: bool, model: str
) -> None:
    flags.parse(environment.get("SAGEMAKER_TRITON_ADDITIONAL_ARGS", "").split())
    flags.set_default_from("sagemaker-safe-port-range", "SAGEMAKER_SAFE_PORT_RANGE", environment)
    flags.set_default("model-control-mode", "explicit")
    if not is_multi_model:
        flags.all("model-repository").append(_SAGEMAKER_REPOSITORY)
        if flags.last("model-control-mode") == "explicit" and "*" not in flags.all("load-model"):
            flags.all("load-model").append(model or "*")


def vertex_ai_options(flags: ParsedFlags, environment: Mapping[str, str]) -> VertexAiOptions:
    if environment.get("AIP_MODE") == "PREDICTION":
        flags.set_default("allow-vertex-ai", True)
        flags.set_default("allow-http", False)
        flags.set_default("allow-grpc", False)
        flags.set_default("vertex-ai-address", _EVERY_INTERFACE)
        flags.set_default("vertex-ai-use-ssl", False)  # the platform calls in plain text
    flags.set_default_from("model-repository", "AIP_STORAGE_URI", environment)
    if not flags.last("allow-vertex-ai"):
        return VertexAiOptions()
    flags.set_default_from("vertex-ai-port", "AIP_HTTP_PORT", environment)

    def route(name: str) -> str:
        path = environment.get(name, "")
        if not path.startswith("/"):
            raise UsageError(f"--allow-vertex-ai needs {name} to be a path, and found {path!r}")
        return path

    return VertexAiOptions(
        predict_route=route("AIP_PREDICT_ROUTE"),
        health_route=route("AIP_HEALTH_ROUTE"),
        default_model=flags.last("vertex-ai-default-model", ""),
    )
