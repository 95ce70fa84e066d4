"""What makes the parameters for padding invalid. `pyruntime.common.padding` has their syntax."""

import math
from collections.abc import Iterator

from pyruntime.common.padding import (
    BACKENDS,
    PAD_INPUTS,
    Padding,
    PaddingError,
    asks_for_padding,
    read_padding,
)
from pyruntime.config.errors import DeferredCheck, at
from pyruntime.config.schema import ModelConfig, parameters_of
from pyruntime.config.tensors import element_bytes, model_dims, type_name

_LARGEST_FLOATS = {"TYPE_FP16": 65504, "TYPE_BF16": 3.38e38, "TYPE_FP32": 3.4e38}


def padding_of(config: ModelConfig) -> Padding | None:
    """Raises PaddingError, unless the configuration is complete and valid."""
    if config.backend not in BACKENDS:
        return None
    parameters = parameters_of(config)
    if asks_for_padding(parameters) and not (config.input and config.output):
        return None  # the backend has yet to list them
    inputs, outputs = (
        {tensor.name: model_dims(tensor) for tensor in side}
        for side in (config.input, config.output)
    )
    return read_padding(parameters, inputs, outputs)


def problems(config: ModelConfig) -> Iterator[str]:
    try:
        padding = padding_of(config)
    except PaddingError as error:
        has_dims = all(tensor.dims for tensor in (*config.input, *config.output))
        deferral = None if has_dims else DeferredCheck.COMPLETION
        yield at(str(error), "parameters", (error.parameter,), deferral=deferral)
        return
    if padding is not None:
        for problem in _conflicts(config, padding):
            text = f"parameter {PAD_INPUTS!r} {problem}"
            yield at(text, "parameters", (PAD_INPUTS,), deferral=at(problem).deferral)


def _conflicts(config: ModelConfig, padding: Padding) -> Iterator[str]:
    is_ragged = any(tensor.allow_ragged_batch for tensor in config.input)
    if is_ragged or config.batch_input or config.batch_output:
        yield "does not go with allow_ragged_batch, batch_input or batch_output; keep one way"
    if config.HasField("sequence_batching"):
        yield "does not go with sequence_batching; remove it"
    elif not (config.max_batch_size and config.HasField("dynamic_batching")):
        yield at("needs a max_batch_size and dynamic_batching", deferral=DeferredCheck.COMPLETION)
    for tensor in config.input:
        datatype, padded = type_name(tensor), padding.inputs.get(tensor.name)
        if datatype and padded and not _holds(datatype, padded.value):
            yield f"pads {tensor.name!r} with {padded.value}, which {datatype} cannot hold"


def _holds(datatype: str, value: int | float) -> bool:
    if datatype == "TYPE_STRING":
        return False
    if "INT" not in datatype and datatype != "TYPE_BOOL":
        return abs(value) == math.inf or abs(value) <= _LARGEST_FLOATS.get(datatype, 1.79e308)
    count = 2 if datatype == "TYPE_BOOL" else 256 ** element_bytes(datatype)
    least = -count // 2 if datatype.startswith("TYPE_INT") else 0
    return isinstance(value, int) and least <= value < least + count
