"""What a built-in backend can never load, whatever the machine and the model's files."""

from __future__ import annotations

from collections.abc import Iterator

from pyruntime.config.backend_parameters import settings_in
from pyruntime.config.errors import at
from pyruntime.config.schema import ModelConfig

_UNUSED = {
    **dict.fromkeys(("sklearn", "xgboost"), ("batch_input", "batch_output")),
    **dict.fromkeys(
        ("huggingface", "mlserver"), ("batch_input", "batch_output", "default_model_filename")
    ),
}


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
