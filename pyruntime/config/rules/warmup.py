"""What makes a `model_warmup` invalid. The worker that reads a data file checks its contents."""

import math
from collections.abc import Iterator
from pathlib import Path

from pyruntime.config.errors import DeferredCheck, at, within
from pyruntime.config.files import leads_outside
from pyruntime.config.schema import Message, ModelConfig
from pyruntime.config.tensors import element_bytes, fits, type_name


def problems(config: ModelConfig, folder: Path) -> Iterator[str]:
    for index, sample in enumerate(config.model_warmup):
        if sample.batch_size:  # or else it is skipped
            found = _sample_problems(sample, config, folder / "warmup")
            yield from within(found, f"model_warmup {sample.name!r} ", "model_warmup", index)


def _sample_problems(sample: Message, config: ModelConfig, data_folder: Path) -> Iterator[str]:
    # A backend that lists the tensors may also turn batching on.
    is_batching_known = config.max_batch_size or (config.input and config.output)
    if is_batching_known and sample.batch_size > max(1, config.max_batch_size):
        yield at(
            f"has batch_size {sample.batch_size}, but max_batch_size is {config.max_batch_size}; "
            f"use at most {max(1, config.max_batch_size)}",
            "batch_size",
            deferral=None if config.max_batch_size else DeferredCheck.COMPLETION,
        )
    declared = {tensor.name: tensor for tensor in config.input}
    others = sorted(set(sample.inputs) - declared.keys())
    for name, tensor in declared.items():
        if name not in sample.inputs and not tensor.optional:
            yield f"lacks input {name!r}" + (f"; it has {others} instead" if others else "")
    for name in sorted(sample.inputs):
        found = _input_problems(sample.inputs[name], declared.get(name), data_folder)
        yield from within(found, f"input {name!r} ", "inputs", (name,))


def _input_problems(tensor: Message, declared: Message | None, data_folder: Path) -> Iterator[str]:
    """An input that is not declared reaches the model too, as Triton's control inputs do."""
    if not (found := type_name(tensor)):
        yield "needs a data_type, such as TYPE_FP32"
    elif declared and type_name(declared) not in ("", found):
        yield f"is {found}, but the model takes {type_name(declared)}"

    dims = list(tensor.dims)
    if any(size < 0 for size in dims):
        yield f"has dims {dims}; give each a fixed size"
    elif declared and declared.dims and not fits(dims, declared.dims):
        yield f"has dims {dims}, but the model takes {list(declared.dims)}, without the batch axis"

    source = tensor.WhichOneof("input_data_type")
    if source is None:
        yield "needs zero_data, random_data or input_data_file"
    elif source == "input_data_file":
        is_outside = leads_outside(tensor.input_data_file)
        path = data_folder / tensor.input_data_file
        if is_outside or not path.is_file():
            yield at(
                f"has input_data_file {tensor.input_data_file!r}, which is not a file in "
                f"{data_folder}",
                deferral=None if is_outside else DeferredCheck.MACHINE,
            )
        elif found not in ("", "TYPE_STRING"):
            held = path.stat().st_size // element_bytes(found)
            if held < math.prod(dims):
                yield f"needs {math.prod(dims)} elements of {found}, but {path} holds {held}"
