"""What makes a `batch_input` or a `batch_output` invalid."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from pyruntime.config.errors import at, choices, within
from pyruntime.config.schema import Message, ModelConfig


def problems(config: ModelConfig) -> Iterator[str]:
    inputs = {tensor.name: tensor for tensor in config.input}
    for field in ("batch_input", "batch_output"):
        entries = getattr(config, field)
        for index, entry in enumerate(entries):
            yield from within(_entry_problems(entry, inputs), f"{field} ", field, index)
        for name, count in Counter(name for one in entries for name in one.target_name).items():
            if count > 1:
                yield at(f"{field} has target_name {name!r} {count} times; keep one", field)
    for index, entry in enumerate(config.batch_input):
        types = entry.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_name
        if entry.data_type not in (types["TYPE_INT32"].number, types["TYPE_FP32"].number):
            yield at(
                "batch_input needs a data_type of TYPE_INT32 or TYPE_FP32",
                "batch_input",
                index,
                "data_type",
            )
        for name in sorted(inputs.keys() & entry.target_name):
            yield at(
                f"batch_input makes {name!r}, so clients cannot send it; remove it from input",
                "batch_input",
                index,
            )
    if config.output:  # or else the backend has yet to list them
        for index, entry in enumerate(config.batch_output):
            found = _scatter_problems(entry, config, inputs)
            yield from within(found, "batch_output ", "batch_output", index)


def _entry_problems(entry: Message, inputs: dict[str, Message]) -> Iterator[str]:
    if entry.kind not in entry.Kind.values():
        yield f"has kind {entry.kind}; use one of {', '.join(entry.Kind.keys())}"
    if len(entry.source_input) != 1:
        yield f"needs one source_input, not {len(entry.source_input)}"
    elif inputs and (name := entry.source_input[0]) not in inputs:
        yield f"has source_input {name!r}, which is not an input; {choices(name, inputs)}"


def _scatter_problems(
    entry: Message, config: ModelConfig, inputs: dict[str, Message]
) -> Iterator[str]:
    outputs = {tensor.name: tensor for tensor in config.output}
    for name in entry.target_name:
        if name not in outputs:
            yield f"has target_name {name!r}, which is not an output; {choices(name, outputs)}"
            continue
        dims = _model_dims(outputs[name])
        for source in sorted(inputs.keys() & entry.source_input):
            if -1 in dims[len(_model_dims(inputs[source])) :]:
                yield (
                    f"takes each -1 in {name!r}, of dims {dims}, from the same axis of "
                    f"{source!r}, which has only {_model_dims(inputs[source])}"
                )


def _model_dims(tensor: Message) -> list[int]:
    return list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)
