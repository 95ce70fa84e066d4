"""Triton's ragged batching, for `batching.py`.

Inputs whose shapes differ between requests are flattened and concatenated. A `batch_input` tells
the model where each request's elements are, and a `batch_output` is divided by an input's shapes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyruntime.backends.base import Config
from pyruntime.backends.common.arrays import AnyArray, Arrays, configured_shape, reshaped
from pyruntime.backends.common.errors import RunError, bad_request
from pyruntime.common.datatypes import CONFIGURED_DTYPES

_Sources = Sequence[NDArray[Any]]  # one input of each request


def _counts(sources: _Sources) -> list[int]:
    return [math.prod(source.shape) for source in sources]


def _item_shapes(sources: _Sources) -> NDArray[Any]:
    shapes = np.array([source.shape for source in sources])
    return shapes[:, 1:].repeat(shapes[:, 0], axis=0)


_BATCH_INPUTS: dict[str, Callable[[_Sources], ArrayLike]] = {
    "BATCH_ELEMENT_COUNT": _counts,
    "BATCH_ACCUMULATED_ELEMENT_COUNT": lambda sources: np.cumsum(_counts(sources)),
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": lambda sources: np.cumsum([0, *_counts(sources)]),
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": lambda sources: np.zeros(max(_counts(sources))),
    "BATCH_ITEM_SHAPE": _item_shapes,
    "BATCH_ITEM_SHAPE_FLATTEN": lambda sources: _item_shapes(sources).ravel(),
}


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


class RaggedLayout:
    def __init__(self, config: Config, join: Callable[[str, _Sources], AnyArray]) -> None:
        self._join = join
        self._flat = {tensor["name"] for tensor in config["input"] if tensor["allow_ragged_batch"]}
        self._batch_inputs = config["batch_input"]
        self.scattered = scattered_outputs(config)
        self._dims = {one["name"]: configured_shape(one, config) for one in config["output"]}

    def gather(self, requests: Sequence[Arrays]) -> Arrays:
        batch = {}
        for name in requests[0]:
            parts = _sources(requests, name)
            batch[name] = self._join(name, list(map(_flat, parts)) if name in self._flat else parts)
        for entry in self._batch_inputs:
            values = _BATCH_INPUTS[entry["kind"]](_sources(requests, entry["source_input"][0]))
            dtype = CONFIGURED_DTYPES[entry["data_type"]]
            batch |= {name: np.array(values, dtype) for name in entry["target_name"]}
        return batch

    def scatter(
        self, name: str, output: NDArray[Any], requests: Sequence[Arrays]
    ) -> list[NDArray[Any]]:
        """Splits a `batch_output`. Each request's variable axes are those of its `source_input`."""
        dims = self._dims[name]
        shapes = [
            [source.shape[axis] if size == -1 else size for axis, size in enumerate(dims)]
            for source in _sources(requests, self.scattered[name])
        ]
        ends = [0, *itertools.accumulate(map(math.prod, shapes))]
        flat = _flat(output)
        if len(flat) != ends[-1]:
            raise RunError(
                f"output {name!r} has {len(flat)} elements, but batch_output divides it by "
                f"input {self.scattered[name]!r} into {shapes}, which needs {ends[-1]}"
            )
        parts = (flat[start:end] for start, end in itertools.pairwise(ends))
        return [reshaped(part, shape) for part, shape in zip(parts, shapes, strict=True)]


def _flat(array: AnyArray) -> AnyArray:
    return reshaped(array, (math.prod(array.shape),))


def _sources(requests: Sequence[Arrays], name: str) -> _Sources:
    if name not in requests[0]:
        raise bad_request(
            f"input {name!r} is needed, as the source_input of a batch_input or batch_output"
        )
    return [request[name] for request in requests]
