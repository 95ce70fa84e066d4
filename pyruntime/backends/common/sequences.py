"""Reads from a configuration the control and state tensors that the sequence batcher adds."""

from __future__ import annotations

from collections.abc import Iterator

from pyruntime.backends.base import Config

_PAIR_TYPES = {
    "int32_false_true": "TYPE_INT32",
    "fp32_false_true": "TYPE_FP32",
    "bool_false_true": "TYPE_BOOL",
}


def is_iterative(config: Config) -> bool:
    return bool(config.get("sequence_batching", {}).get("iterative_sequence"))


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
