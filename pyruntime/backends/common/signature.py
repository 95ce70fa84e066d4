"""The inputs and outputs that a model file declares, used to complete and check a configuration.

The ONNX, TensorFlow and TensorRT backends each read a `ModelSignature` from their file. All three
spell its types as ONNX does.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common.model_tensors import (
    added_inputs,
    configured_shape,
    model_inputs,
    scattered_outputs,
    states,
)
from pyruntime.common.datatypes import CONFIGURED_DTYPES

log = logging.getLogger(__name__)

_ONNX_NAMES = {  # where they are not NumPy's
    "TYPE_FP32": "float",
    "TYPE_FP64": "double",
    "TYPE_STRING": "string",
    "TYPE_BF16": "bfloat16",
}
_ELEMENT_TYPES = {_ONNX_NAMES.get(one, dtype.name): one for one, dtype in CONFIGURED_DTYPES.items()}
_TENSOR_TYPES = {
    form.format(element): data_type
    for element, data_type in _ELEMENT_TYPES.items()
    for form in ("tensor({})", "optional(tensor({}))")
}


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output, as the model file declares it."""

    name: str
    onnx_type: str  # such as "tensor(float)"
    # A size, a symbol, or None for each axis. ONNX Runtime reports an unknown rank as a scalar.
    shape: tuple[int | str | None, ...]
    optional: bool

    @property
    def is_servable(self) -> bool:
        return self.onnx_type in _TENSOR_TYPES

    @property
    def data_type(self) -> str:
        return _TENSOR_TYPES[self.onnx_type]

    @property
    def dtype(self) -> np.dtype[Any]:
        return CONFIGURED_DTYPES[self.data_type]

    @property
    def dims(self) -> list[int]:
        return [size if isinstance(size, int) else -1 for size in self.shape]

    @property
    def can_batch(self) -> bool:
        return self.dims[:1] == [-1]


@dataclass(frozen=True)
class ModelSignature:
    inputs: dict[str, TensorInfo]
    initializers: dict[str, TensorInfo]  # weights that a request may override
    outputs: dict[str, TensorInfo]

    def tensors(self, side: str) -> dict[str, TensorInfo]:
        """All that a configuration may list under "input" or "output"."""
        return self.inputs | self.initializers if side == "input" else self.outputs


def completed(config: Config, signature: ModelSignature, default_max_batch_size: int) -> Config:
    """Fill in the inputs or the outputs where none are listed, and batch if the model can."""
    generated = {name for entry in config["batch_input"] for name in entry["target_name"]}
    generated |= {tensor["name"] for tensor in added_inputs(config)}
    sent = [info for info in signature.inputs.values() if info.name not in generated]
    outputs = [] if config["output"] else _servable_outputs(config["name"], signature)
    state_outputs = {state["output_name"] for state in states(config)}
    sides = {
        "input": [] if config["input"] else sent,
        "output": [info for info in outputs if info.name not in state_outputs] or outputs,
    }
    config = dict(config)
    if config["max_batch_size"] == 0 and _may_batch(config, signature, sides):
        config["max_batch_size"] = default_max_batch_size
    if config["max_batch_size"] > 1 and "sequence_batching" not in config:
        config.setdefault("dynamic_batching", {})
    for side, infos in sides.items():
        if infos:
            config[side] = [describe(side, info, config["max_batch_size"] > 0) for info in infos]
    return config


def _servable_outputs(model: str, signature: ModelSignature) -> list[TensorInfo]:
    outputs = list(signature.outputs.values())
    if not (servable := [info for info in outputs if info.is_servable]):
        _check_servable("output", outputs[0])
    for info in outputs:
        if not info.is_servable:
            log.warning("model %r: leaving out output %r, a %s", model, info.name, info.onnx_type)
    return servable


def _may_batch(
    config: Config, signature: ModelSignature, added: dict[str, list[TensorInfo]]
) -> bool:
    """Whether every tensor has a variable first axis, and the listed ones' dims omit it."""
    for side, infos in added.items():
        if not all(info.can_batch for info in infos):
            return False
        for tensor in config[side]:
            info = find(side, tensor["name"], signature)
            if not info.can_batch or len(configured_shape(tensor, config)) == len(info.shape):
                return False
    return True


def describe(side: str, info: TensorInfo, batches: bool) -> Config:
    _check_servable(side, info)
    if batches:
        _check_batchable(side, info)
    dims = info.dims[1:] if batches else info.dims
    tensor: Config = {"name": info.name, "data_type": info.data_type, "dims": dims or [1]}
    if batches and not dims:
        tensor["reshape"] = {"shape": []}
    if side == "input":
        tensor |= {"optional": info.optional, "allow_ragged_batch": False}
    return tensor


def check(config: Config, signature: ModelSignature) -> None:
    """Refuse a configuration that does not describe the model."""
    scattered = scattered_outputs(config)
    for side, tensors in (("input", model_inputs(config)), ("output", config["output"])):
        for tensor in tensors:
            info = find(side, tensor["name"], signature)
            _check_servable(side, info)
            if tensor["data_type"] != info.data_type:
                raise LoadError(
                    f"{side} {info.name!r} is {tensor['data_type']} in the configuration, "
                    f"but the model has {info.data_type}"
                )
            # Without a declared axis it is a scalar or has any rank, and only a run can tell.
            if not info.shape or (side == "output" and info.name in scattered):
                continue
            if "dims" in tensor and not tensor.get("allow_ragged_batch"):
                _check_shape(side, info, tensor, config)
            elif len(info.dims) != len(tensor["shape"]) or not info.can_batch:
                raise LoadError(
                    f"input {info.name!r} has shape {info.dims} in the model, but as a ragged "
                    f"input or a batch_input it gets {[-1] * len(tensor['shape'])}"
                )
    listed = {tensor["name"]: tensor for tensor in model_inputs(config)}
    for info in signature.inputs.values():
        if info.optional:
            continue
        if info.name not in listed:
            raise LoadError(
                f"the configuration lacks input {info.name!r}, a {info.onnx_type} "
                f"of shape {info.dims} that the model needs"
            )
        if listed[info.name]["optional"]:
            raise LoadError(
                f"input {info.name!r} is optional in the configuration, but the model needs it; "
                "only an initializer or an input of an optional type may be left out"
            )


def find(side: str, name: str, signature: ModelSignature) -> TensorInfo:
    if info := signature.tensors(side).get(name):
        return info
    names = list(signature.inputs if side == "input" else signature.outputs)
    raise LoadError(f"the model has no {side} {name!r}; its {side}s are {names}")


def _check_servable(side: str, info: TensorInfo) -> None:
    if not info.is_servable:
        raise LoadError(
            f"{side} {info.name!r} is a {info.onnx_type}, which the protocol cannot carry; "
            f"export it as a tensor of one of {', '.join(_ELEMENT_TYPES)}"
        )


def _check_batchable(side: str, info: TensorInfo) -> None:
    if not info.can_batch:
        raise LoadError(
            f"{side} {info.name!r} has shape {info.dims} in the model, and batching needs a "
            "variable first dimension; set max_batch_size: 0, or export with a dynamic batch axis"
        )


def _check_shape(side: str, info: TensorInfo, tensor: Config, config: Config) -> None:
    batches = config["max_batch_size"] > 0
    if batches:
        _check_batchable(side, info)
    shape = configured_shape(tensor, config)
    # An input may be variable only where the model's is. An output may be variable anywhere.
    if len(shape) != len(info.dims) or not all(
        declared in (-1, size) or (side == "output" and size == -1)
        for size, declared in zip(shape, info.dims, strict=True)
    ):
        field = "reshape" if "reshape" in tensor else "dims"
        raise LoadError(
            f"{side} {info.name!r} has shape {shape} in the configuration "
            f"({'the batch axis, then ' if batches else ''}{field}), but the model has "
            f"{info.dims}; {field} {info.dims[1:] if batches else info.dims} would fit"
        )
