"""The rules on which backend runs a model, and on what a built-in backend can never load."""

from __future__ import annotations

from collections.abc import Iterator

from pyruntime.config.errors import DeferredCheck, at, choices
from pyruntime.config.formats import ENSEMBLE, FORMATS
from pyruntime.config.rules.backend_parameters import settings_in
from pyruntime.config.schema import ModelConfig

_UNUSED = {
    **dict.fromkeys(("sklearn", "xgboost"), ("batch_input", "batch_output")),
    **dict.fromkeys(
        ("huggingface", "mlserver"), ("batch_input", "batch_output", "default_model_filename")
    ),
}


def selection_problems(config: ModelConfig) -> Iterator[str]:
    """Whether it is clear what runs the model, which the other rules depend on."""
    if config.platform == ENSEMBLE:
        yield from _ensemble_problems(config)
    elif config.HasField("ensemble_scheduling"):
        yield at(
            f'ensemble_scheduling needs platform: "{ENSEMBLE}", and no backend',
            "ensemble_scheduling",
        )
    elif config.backend:
        platforms = [one.platform for one in FORMATS if one.backend == config.backend]
        if any(platforms) and config.platform not in platforms:
            yield at(
                f"platform {config.platform!r} does not go with backend {config.backend!r}; "
                f"use {platforms[0]!r}, or leave platform out",
                "platform",
            )
    elif any(one.backend == config.platform for one in FORMATS):
        yield at(
            f'{config.platform!r} is not a platform; write backend: "{config.platform}"', "platform"
        )
    elif config.platform:
        known = [ENSEMBLE, *(one.platform for one in FORMATS if one.platform)]
        yield at(
            f"unknown platform {config.platform!r}; {choices(config.platform, known)}", "platform"
        )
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
    if backend in ("sklearn", "xgboost") and bool(config.input) != bool(config.output):
        yield "list both the inputs and the outputs in config.pbtxt, or neither"
    if backend == "mlserver" and "implementation" not in settings_in(config):
        yield (
            'the mlserver backend needs a model-settings.json whose "implementation" names a '
            'class, such as "model.MyModel"'
        )
    for field in _UNUSED.get(backend, ()):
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


def _ensemble_problems(config: ModelConfig) -> Iterator[str]:
    """What needs no look at the wiring, which `pyruntime.graphs` checks."""
    if config.backend:
        yield at(f"an ensemble has no backend; remove backend {config.backend!r}", "backend")
    for field, _ in config.ListFields():
        if field.name in ("instance_group", "optimization", "model_warmup"):
            yield at(
                f"an ensemble cannot have {field.name}; set it on the steps' models", field.name
            )
    if not config.ensemble_scheduling.step:
        yield at("an ensemble needs ensemble_scheduling, with at least one step", "platform")
    for number, step in enumerate(config.ensemble_scheduling.step, 1):
        if not step.model_name:
            yield at(f"step {number} needs a model_name", "ensemble_scheduling", "step", number - 1)
