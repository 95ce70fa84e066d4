"""The `args` and `env` of a predictor's container: each is harmless, honoured, or refused."""

from __future__ import annotations

import os
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

from pyruntime.config.errors import closest
from pyruntime.graphs.manifest_document import Part

MOUNT = "/mnt/models"  # where KServe puts the files of `storageUri`
_NAMES_THE_FILES = ("model_dir", "model_base_path", "model_store", "model_repository")

# By server, the options that say only how it listens, logs, or spends cores and memory.
_KSERVE = """
    model_name http_port grpc_port workers max_threads max_asyncio_workers enable_grpc event_loop
    enable_docs_url enable_latency_logging configure_logging log_config_file access_log_format
    timeout_keep_alive grpc_max_*_message_length nthread
"""
_HUGGINGFACE = """
    backend disable_log_* max_log_len return_token_type_ids gpu_memory_utilization enforce_eager
    tensor_parallel_size pipeline_parallel_size max_num_seqs max_num_batched_tokens swap_space
    block_size enable_prefix_caching enable_chunked_prefill distributed_executor_backend
"""
_TF_SERVING = """
    model_name port rest_api_port rest_api_num_threads rest_api_timeout_in_ms grpc_max_threads
    enable_batching batching_parameters_file tensorflow_*_parallelism monitoring_config_file
    enable_model_warmup file_system_poll_wait_seconds per_process_gpu_memory_fraction
"""
_TRITON = """
    log_* allow_* *_port *_thread_count *_pool_byte_size metrics_* trace_* exit_* strict_*
    model_control_mode load_model repository_poll_secs disable_auto_complete_config
"""
_TORCHSERVE = "disable_token_auth enable_model_api"
_HARMLESS_OPTIONS = {
    "sklearn": _KSERVE,
    "xgboost": _KSERVE,
    "huggingface": _KSERVE + _HUGGINGFACE,
    "tensorflow": _TF_SERVING,
    "onnx": _TRITON,
    "triton": _TRITON,
    "pytorch": _TRITON + _TORCHSERVE,
}

# Threads, logs, devices, caches, and access to storage, without which a load fails visibly.
_HARMLESS_VARIABLES = """
    *_NUM_THREADS TOKENIZERS_PARALLELISM *_LOG_LEVEL *_LOGLEVEL *_LOGGING_LEVEL PYTHONUNBUFFERED
    CUDA_VISIBLE_DEVICES NVIDIA_* NCCL_* PYTORCH_CUDA_ALLOC_CONF VLLM_CPU_* SAFETENSORS_FAST_GPU
    HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_HOME HF_HUB_* TRANSFORMERS_CACHE
    AWS_* S3_* AZURE_* GOOGLE_APPLICATION_CREDENTIALS *_PROXY
    MLSERVER_*_PORT MLSERVER_*PARALLEL_WORKERS MLSERVER_DEBUG MLSERVER_MODEL_NAME
    TS_SERVICE_ENVELOPE
"""


class Option(NamedTuple):
    value: str  # empty for a switch
    where: Part


def options_in(container: Part, model_format: str, honoured: Collection[str]) -> dict[str, Option]:
    """The `honoured` among its `args`, which may be `--name=value` or `--name value`."""
    words = container["args"].elements()
    if words and words[0].text() == "tritonserver":
        del words[0]
    options = {}
    while words:
        word = words.pop(0)
        if not word.text().startswith("--"):
            word.refuse(f"{word.text()!r} is not an option; write it as --name=value")
        flag, equals, value = word.text().partition("=")
        if not equals and words and not words[0].text().startswith("--"):
            value = words.pop(0).text()
        name = flag[2:].replace("-", "_")
        if name in honoured:
            options[name] = Option(value, word)
        elif name in _NAMES_THE_FILES:
            if value.rstrip("/") != MOUNT:
                word.refuse(f"{flag} must be {MOUNT}; give the files' own path as storageUri")
        elif not _matches_any(name, _HARMLESS_OPTIONS[model_format]):
            close = closest(name, honoured, likeness=0.8)
            advice = f"did you mean '--{close}'?" if close else "remove it to do without it"
            word.refuse(f"{flag} is not supported; {advice}")
    return options


def variables_in(container: Part, honoured: Collection[str]) -> dict[str, str]:
    """The `honoured` among its `env`. Models have the server's, which must hold any others."""
    variables = {}
    for entry in container["env"].elements():
        name = entry.only("name", "value", "valueFrom")["name"].text()
        value, is_secret = entry["value"].text(""), entry["valueFrom"].is_given
        if name in honoured:
            if is_secret:
                entry.refuse(f"valueFrom needs Kubernetes; give {name} its value here")
            variables[name] = value
        elif _matches_any(name.upper(), _HARMLESS_VARIABLES):
            continue
        elif name.startswith("MLSERVER_"):
            entry.refuse(f"{name} is not read; put the setting in the model's model-settings.json")
        elif name not in os.environ or (os.environ[name] != value and not is_secret):
            entry.refuse(
                f"{name} is not set to this in the server's environment, which is the one that "
                "models have; set it there, or remove it here"
            )
    return variables


def _matches_any(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
