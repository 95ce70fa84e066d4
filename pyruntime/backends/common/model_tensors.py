"""Works out from a configuration which tensors a model takes and gives, and in what shapes.

Besides the declared ones, there are ragged batching's inputs, and a sequence's controls and state.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime.backends.base import Config
from pyruntime.common.datatypes import CONFIGURED_DTYPES

_PAIR_TYPES = {
    "int32_false_true": "TYPE_INT32",
    "fp32_false_true": "TYPE_FP32",
    "bool_false_true": "TYPE_BOOL",
}


def configured_shape(tensor: Config, config: Config) -> list[int]:
    """The shape that the model sees: after `reshape`, and with the batch axis."""
    dims = tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"]
    return [-1, *dims] if config["max_batch_size"] > 0 else list(dims)


def empty_output(output: Config, config: Config) -> NDArray[Any]:
    """An empty array for a declared output, each of whose variable axes is 0."""
    shape = [max(size, 0) for size in configured_shape(output, config)]
    return np.empty(shape, CONFIGURED_DTYPES[output["data_type"]])


def is_ragged(config: Config) -> bool:
    flat = any(tensor["allow_ragged_batch"] for tensor in config["input"])
    return bool(flat or config["batch_input"] or config["batch_output"])


def model_inputs(config: Config) -> list[Config]:
    """The inputs, then the batch inputs. Each has the `shape` in which the model gets it."""
    inputs = [
        tensor
        | {"shape": [-1] if tensor["allow_ragged_batch"] else configured_shape(tensor, config)}
        for tensor in config["input"]
    ]
    for entry in config["batch_input"]:
        shape = [-1, -1] if entry["kind"] == "BATCH_ITEM_SHAPE" else [-1]
        inputs += [
            {"name": name, "data_type": entry["data_type"], "optional": False, "shape": shape}
            for name in entry["target_name"]
        ]
    return inputs


def scattered_outputs(config: Config) -> dict[str, str]:
    """For each `batch_output`, the input whose shape says how much of it a request gets."""
    return {
        name: entry["source_input"][0]
        for entry in config["batch_output"]
        for name in entry["target_name"]
    }


def states(config: Config) -> list[Config]:
    return list(config.get("sequence_batching", {}).get("state", ()))


def keeps_own_state(config: Config) -> bool:
    """Whether a sequence's state lives in the model itself, rather than in state tensors."""
    return "sequence_batching" in config and not states(config)


def controls(config: Config) -> Iterator[Config]:
    """The control inputs: `name`, `data_type` and, except for the sequence id, the `true` value."""
    for tensor in config.get("sequence_batching", {}).get("control_input", ()):
        for control in tensor["control"]:
            found = {"name": tensor["name"], "data_type": control["data_type"]}
            for field, data_type in _PAIR_TYPES.items():
                if control[field]:
                    found |= {"data_type": data_type, "true": control[field][1]}
            yield found


def added_inputs(config: Config) -> list[Config]:
    """The control and state inputs, in the form of a configuration's `input`."""
    tensors = [(one["name"], one["data_type"], [1]) for one in controls(config)]
    tensors += [(one["input_name"], one["data_type"], one["dims"]) for one in states(config)]
    plain = {"optional": False, "allow_ragged_batch": False}
    return [{"name": name, "data_type": kind, "dims": dims} | plain for name, kind, dims in tensors]


def with_sequence_tensors(config: Config) -> Config:
    """The configuration with the control and state tensors among its inputs and outputs."""
    declared = {tensor["name"] for tensor in config["output"]}
    outputs = [
        {"name": one["output_name"], "data_type": one["data_type"], "dims": one["dims"]}
        for one in states(config)
        if one["output_name"] not in declared
    ]
    return config | {
        "input": config["input"] + added_inputs(config),
        "output": config["output"] + outputs,
    }
