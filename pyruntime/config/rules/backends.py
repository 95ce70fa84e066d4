"""The rules on which backend runs a model, and on what each built-in backend accepts.

A configuration's `parameters` are free-form: clients read their own there, and Triton's backends
ignore those that they do not know. So an unknown parameter gets a warning, whereas an unknown
field of model-settings.json is an error.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from pyruntime.common import padding
from pyruntime.common.huggingface_tasks import ALIASES, TASKS
from pyruntime.config.errors import DeferredCheck, at, choices
from pyruntime.config.files import ENSEMBLE, FORMATS
from pyruntime.config.schema import ModelConfig, parameters_of
from pyruntime.config.tensors import type_name

SETTINGS = "model_settings"
ESTIMATOR_BACKENDS = ("sklearn", "xgboost", "lightgbm")


class _Allowed(NamedTuple):
    allows: Callable[[str], object]
    expected: str = ""

    def problem(self, key: str, text: str) -> str:
        is_allowed = self.allows(text)
        return "" if is_allowed else f"parameter {key!r} is {text!r}; it must be {self.expected}"


def _matching(pattern: str, expected: str) -> _Allowed:
    return _Allowed(re.compile(pattern, re.ASCII | re.IGNORECASE).fullmatch, expected)


def _one_of(*texts: str) -> _Allowed:
    return _Allowed(texts.__contains__, " or ".join(filter(None, texts)))


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _each(names: str, values: _Allowed) -> dict[str, _Allowed]:
    return dict.fromkeys(names.split(), values)


_TEXT = _Allowed(lambda _: True)
_SWITCH = _matching("[01]|true|false|on|off", "0 or 1, or false or true")
_THREADS = _matching(r"\s*[-+]?\d+\s*", "a whole number, or 0 for the default")
_COUNT = _matching(r"\d{1,18}", "a whole number")
_OBJECT = _Allowed(lambda text: _json_object(text) is not None, "a JSON object")
_ESTIMATOR = {
    "predict_fn": _TEXT,
    "answers_as": _one_of("", "kserve", "mlserver"),
    "thread_count": _THREADS,
    SETTINGS: _OBJECT,
}
_HUGGINGFACE = {
    "task": _Allowed({"", *TASKS, *ALIASES}.__contains__, f"one of {', '.join(TASKS)}"),
    **_each("task_suffix pretrained_model pretrained_tokenizer device", _TEXT),
    "model_kwargs": _OBJECT,
    "max_length": _COUNT,
    "framework": _one_of("pt"),
    **_each("intra_op_threads inter_op_threads", _THREADS),
}

# A Python model, or another package's backend, reads whatever it likes.
_KNOWN: dict[str, dict[str, _Allowed]] = {
    "onnxruntime": {
        **_each("intra_op_thread_count inter_op_thread_count", _THREADS),
        **_each("execution_mode enable_mem_arena enable_mem_pattern", _SWITCH),
        "session.intra_op.allow_spinning": _TEXT,
        "session.use_device_allocator_for_initializers": _TEXT,
        "memory.enable_memory_arena_shrinkage": _TEXT,
    },
    "pytorch": {
        **_each("INFERENCE_MODE DISABLE_OPTIMIZED_EXECUTION DISABLE_CUDNN", _SWITCH),
        **_each("ENABLE_JIT_EXECUTOR ENABLE_JIT_PROFILING ENABLE_TENSOR_FUSER", _SWITCH),
        **_each("INTRA_OP_THREAD_COUNT INTER_OP_THREAD_COUNT", _THREADS),
        **_each("NUM_THREADS NUM_INTEROP_THREADS", _THREADS),
        "TORCH_COMPILE_OPTIONAL_PARAMETERS": _OBJECT,
    },
    "tensorflow": {
        **_each("TF_SIGNATURE_DEF TF_GRAPH_TAG", _TEXT),
        **_each("TF_NUM_INTRA_THREADS TF_NUM_INTER_THREADS", _THREADS),
        "answers_as": _one_of("", "kserve"),
    },
    "tensorrt": {
        "version_compatible": _SWITCH,
        **_each("min_shapes opt_shapes max_shapes", _TEXT),
        "precision_mode": _matching("TF32|FP32|FP16|BF16", "one of TF32, FP32, FP16, BF16"),
        "max_workspace_size_bytes": _COUNT,
    },
    **dict.fromkeys(ESTIMATOR_BACKENDS, _ESTIMATOR),
    "fil": {
        "model_type": _one_of(
            "xgboost", "xgboost_json", "xgboost_ubj", "lightgbm", "treelite_checkpoint"
        ),
        **_each("is_classifier output_class predict_proba", _SWITCH),
        "threshold": _matching(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", "a number"),
        "cpu_nthread": _THREADS,
        # These tune Triton's own kernels and parser, and change no answer.
        **_each("algo layout storage_type blocks_per_sm threads_per_tree chunk_size", _TEXT),
        **_each("transfer_threshold use_experimental_optimizations", _TEXT),
        "xgboost_allow_unknown_field": _TEXT,
    },
    "huggingface": _HUGGINGFACE | {SETTINGS: _OBJECT},
    "mlserver": {SETTINGS: _OBJECT},
}
# Of a model-settings.json's `parameters.extra`.
_EXTRA = {
    **{backend: {"predict_fn": _TEXT} for backend in ESTIMATOR_BACKENDS},
    "huggingface": _HUGGINGFACE,
}
BUILT_IN = ("python", *_KNOWN)

# The server's own, and one of Triton's python backend that is often copied to other models.
_FOR_ANY = ("EXECUTION_TIMEOUT_SECONDS", "EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")
# Triton's that change results, and that are not honoured.
_REFUSED = {"tensorflow": ("TF_INIT_OPS_FILE",)}
# Fields of the configuration that a backend cannot honour.
_UNSUPPORTED = {
    **dict.fromkeys((*ESTIMATOR_BACKENDS, "fil"), ("batch_input", "batch_output")),
    "huggingface": ("batch_input", "batch_output", "default_model_filename"),
    "mlserver": ("batch_input", "batch_output", "default_model_filename"),
}
# MLServer's extras that only tune.
_TUNING = {"huggingface": ("optimum_model", "batch_size")}

_SETTINGS_FIELDS = (
    *("implementation", "parameters", "max_batch_size", "max_batch_time", "inputs", "outputs"),
    *("name", "version", "versions", "platform", "description"),
    *("parallel_workers", "warm_workers", "cache_enabled"),
)
_SETTINGS_PARAMETERS = (
    *("uri", "content_type", "extra", "version", "format"),
    *("inference_pool_gid", "autogenerate_inference_pool_gid"),
)
ENVIRONMENTS = ("environment_path", "environment_tarball")  # in the order that MLServer tries


def selection_problems(config: ModelConfig) -> Iterator[str]:
    """Whether it is clear what runs the model, which the other rules depend on."""
    if config.platform == ENSEMBLE:
        yield from _ensemble_problems(config)
    elif config.HasField("ensemble_scheduling"):
        problem = f'ensemble_scheduling needs platform: "{ENSEMBLE}", and no backend'
        yield at(problem, "ensemble_scheduling")
    elif config.backend:
        platforms = [one.platform for one in FORMATS if one.backend == config.backend]
        if any(platforms) and config.platform not in platforms:
            yield at(
                f"platform {config.platform!r} does not go with backend {config.backend!r}; "
                f"use {platforms[0]!r}, or leave platform out",
                "platform",
            )
    elif any(one.backend == config.platform for one in FORMATS):
        problem = f'{config.platform!r} is not a platform; write backend: "{config.platform}"'
        yield at(problem, "platform")
    elif config.platform:
        known = [ENSEMBLE, *(one.platform for one in FORMATS if one.platform)]
        problem = f"unknown platform {config.platform!r}; {choices(config.platform, known)}"
        yield at(problem, "platform")
    else:
        yield at(
            'nothing says which backend runs this model; set backend (such as "python" or '
            '"onnxruntime"), or put model.py or model.onnx in a version folder such as 1/',
            deferral=DeferredCheck.MACHINE,
        )


def problems(config: ModelConfig) -> Iterator[str]:
    """Before `fill_defaults`, which puts KIND_AUTO on the CPU."""
    backend = config.backend
    if config.platform == "tensorflow_graphdef":
        yield at(
            "platform 'tensorflow_graphdef': a GraphDef is not supported; export the model as a "
            "SavedModel",
            "platform",
        )
    if backend == "pytorch" and not (config.input and config.output):
        yield "a PyTorch model needs a config.pbtxt that lists its inputs and outputs"
    if backend in ESTIMATOR_BACKENDS and bool(config.input) != bool(config.output):
        yield "list both the inputs and the outputs in config.pbtxt, or neither"
    if backend == "fil":
        yield from _fil_problems(config)
    if backend == "mlserver" and "implementation" not in _settings_in(config):
        yield (
            'the mlserver backend needs a model-settings.json whose "implementation" names a '
            'class, such as "model.MyModel"'
        )
    for field in _UNSUPPORTED.get(backend, ()):
        if getattr(config, field):
            yield at(f"{field} is not supported by the {backend} backend; remove it", field)
    for index, group in enumerate(config.instance_group):
        if backend == "tensorrt" and group.kind == group.KIND_CPU:
            problem = "a TensorRT model runs only on a GPU; use KIND_GPU or KIND_AUTO"
            yield at(problem, "instance_group", index, "kind")
    is_on_gpu = any(group.gpus or group.kind == group.KIND_GPU for group in config.instance_group)
    if config.cc_model_filenames and is_on_gpu and backend in ("onnxruntime", "pytorch"):
        yield at(
            f"cc_model_filenames is not supported: the {backend} backend would run another file "
            "than it names; use default_model_filename",
            "cc_model_filenames",
        )
    if backend in _KNOWN:
        yield from _parameter_problems(config)


def _fil_problems(config: ModelConfig) -> Iterator[str]:
    if [tensor.name for tensor in config.input] != ["input__0"]:
        yield at("a fil model needs one input, named 'input__0'", "input")
    if {tensor.name for tensor in config.output} - {"treeshap_output"} != {"output__0"}:
        problem = "a fil model needs the output 'output__0', and may also have 'treeshap_output'"
        yield at(problem, "output")
    for side in ("input", "output"):
        for index, tensor in enumerate(getattr(config, side)):
            if type_name(tensor) != "TYPE_FP32":
                problem = f"{side} {tensor.name!r} of a fil model must be TYPE_FP32"
                yield at(problem, side, index, "data_type")
    for index, tensor in enumerate(config.input):
        for field in ("optional", "allow_ragged_batch"):
            if getattr(tensor, field):
                yield at(f"a fil model's input cannot set {field}", "input", index, field)
    if not {"is_classifier", "output_class"} & set(config.parameters):
        yield "a fil model needs the parameter 'is_classifier', as true or false"


def _ensemble_problems(config: ModelConfig) -> Iterator[str]:
    """What needs no look at the wiring, which `pyruntime.graphs` checks."""
    if config.backend:
        yield at(f"an ensemble has no backend; remove backend {config.backend!r}", "backend")
    for field, _ in config.ListFields():
        if field.name in ("instance_group", "optimization", "model_warmup"):
            problem = f"an ensemble cannot have {field.name}; set it on the steps' models"
            yield at(problem, field.name)
    if not config.ensemble_scheduling.step:
        yield at("an ensemble needs ensemble_scheduling, with at least one step", "platform")
    for number, step in enumerate(config.ensemble_scheduling.step, 1):
        if not step.model_name:
            yield at(f"step {number} needs a model_name", "ensemble_scheduling", "step", number - 1)


def _parameter_problems(config: ModelConfig) -> Iterator[str]:
    known = _KNOWN[config.backend]
    for key, value in sorted(config.parameters.items()):
        if key in _REFUSED.get(config.backend, ()):
            yield at(f"parameter {key!r} is not supported; remove it", "parameters", (key,))
        elif key in known and (problem := known[key].problem(key, value.string_value)):
            yield at(problem, "parameters", (key,))
    for keys, problem in settings_problems(config.backend, _settings_in(config)):
        yield at(f"{SETTINGS}, {'.'.join(keys)}: {problem}", "parameters", (SETTINGS,))


def warnings(config: ModelConfig) -> Iterator[str]:
    if known := _KNOWN.get(config.backend):
        if config.backend in padding.BACKENDS:  # rules/padding.py checks these
            known = known | dict.fromkeys(padding.PARAMETERS, _TEXT)
        for key in sorted(set(config.parameters) - {*known, *_FOR_ANY}):
            problem = f"parameter {key!r} has no effect on the {config.backend} backend"
            yield at(f"{problem}; {choices(key, known)}", "parameters", (key,))


def _settings_in(config: ModelConfig) -> dict[str, Any]:
    return _json_object(parameters_of(config).get(SETTINGS, "{}")) or {}


def settings_problems(
    backend: str, settings: Mapping[str, Any]
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each comes with the keys that lead to its field."""
    for key in settings:
        if key not in _SETTINGS_FIELDS and not key.startswith(("_", "$", "/")):  # or a comment
            yield (key,), f"unknown field; {choices(key, _SETTINGS_FIELDS)}"
    if not isinstance(parameters := settings.get("parameters") or {}, dict):
        yield ("parameters",), "it must be an object"
        return
    for key, value in parameters.items():
        if key in ENVIRONMENTS:
            if value:
                yield ("parameters", key), "give it as the parameter EXECUTION_ENV_PATH"
        elif key not in _SETTINGS_PARAMETERS and backend != "mlserver":  # a class may read it
            known = (*_SETTINGS_PARAMETERS, *ENVIRONMENTS)
            yield ("parameters", key), f"unknown field; {choices(key, known)}"
    if not isinstance(extra := parameters.get("extra") or {}, dict):
        yield ("parameters", "extra"), "it must be an object"
    elif backend in _EXTRA:
        for key, value in extra.items():
            text = value if isinstance(value, str) else json.dumps(value)
            if value is not None and (problem := _extra_problem(backend, key, text)):
                yield ("parameters", "extra", key), problem


def _extra_problem(backend: str, key: str, text: str) -> str:
    known = _EXTRA[backend]
    if key in known:
        return known[key].problem(key, text)
    if key in _TUNING.get(backend, ()):
        return ""
    return f"parameter {key!r} is not one that the {backend} backend reads; {choices(key, known)}"
