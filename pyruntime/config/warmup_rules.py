"""What makes a `model_warmup` invalid. The worker that reads a data file checks its contents."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from pyruntime.config.errors import Excuse, at, within
from pyruntime.config.schema import Message, ModelConfig


def problems(config: ModelConfig, folder: Path) -> Iterator[str]:
    for index, sample in enumerate(config.model_warmup):
        if sample.batch_size:  # or else it is skipped
            found = _sample_problems(sample, config, folder / "warmup")
            yield from within(found, f"model_warmup {sample.name!r} ", "model_warmup", index)


def _sample_problems(sample: Message, config: ModelConfig, data_folder: Path) -> Iterator[str]:
    # A backend that lists the tensors may also turn batching on.
    is_settled = config.max_batch_size or (config.input and config.output)
    if is_settled and sample.batch_size > max(1, config.max_batch_size):
        yield at(
            f"has batch_size {sample.batch_size}, but max_batch_size is {config.max_batch_size}; "
            f"use at most {max(1, config.max_batch_size)}",
            "batch_size",
            excuse=None if config.max_batch_size else Excuse.COMPLETION,
        )
    declared = {tensor.name: tensor for tensor in config.input}
    others = sorted(set(sample.inputs) - declared.keys())
    for name, tensor in declared.items():
        if name not in sample.inputs and not tensor.optional:
            yield f"lacks input {name!r}" + (f"; it has {others} instead" if others else "")
    for name in sorted(sample.inputs):
        found = _input_problems(sample.inputs[name], declared.get(name), data_folder)
        for problem in within(found, f"input {name!r} "):
            yield at(problem, "inputs", (name,))


def _input_problems(given: Message, declared: Message | None, data_folder: Path) -> Iterator[str]:
    """An input that is not declared reaches the model too, as Triton's control inputs do."""
    types = given.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
    if not given.data_type or given.data_type not in types:
        yield "needs a data_type, such as TYPE_FP32"
    elif declared and declared.data_type in types and given.data_type != declared.data_type:
        found, wanted = types[given.data_type].name, types[declared.data_type].name
        yield f"is {found}, but the model takes {wanted}"

    dims = list(given.dims)
    if any(size < 0 for size in dims):
        yield f"has dims {dims}; give each a fixed size"
    elif declared and not _fits(dims, list(declared.dims)):
        yield f"has dims {dims}, but the model takes {list(declared.dims)}, without the batch axis"

    source = given.WhichOneof("input_data_type")
    if source is None:
        yield "needs zero_data, random_data or input_data_file"
    elif source == "input_data_file":
        path = Path(os.path.normpath(given.input_data_file))
        is_outside = path.is_absolute() or ".." in path.parts
        if is_outside or not (data_folder / path).is_file():
            yield at(
                f"has input_data_file {given.input_data_file!r}, which is not a file in "
                f"{data_folder}",
                excuse=None if is_outside else Excuse.MACHINE,
            )


def _fits(shape: list[int], dims: list[int]) -> bool:
    return len(shape) == len(dims) and all(
        dim in (-1, size) for size, dim in zip(shape, dims, strict=True)
    )
