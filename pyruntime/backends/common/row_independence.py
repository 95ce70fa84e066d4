"""Tests whether a model computes each row independently, before it is batched by default.

No model file records that: a variable first axis may be time, or a set that is normalised as a
whole. So the ONNX, TensorFlow and TensorRT backends run synthetic rows together and alone, and
compare the outputs. A scikit-learn model is inspected instead (`sklearn/backend.py`).
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime.backends.base import Config
from pyruntime.backends.common.arrays import MAX_SYNTHETIC_ELEMENTS, Arrays, Shapes, on_host
from pyruntime.backends.common.batching import RunArrays
from pyruntime.backends.common.errors import RunError
from pyruntime.backends.common.model_tensors import configured_shape
from pyruntime.common.datatypes import CONFIGURED_DTYPES

log = logging.getLogger(__name__)

_ROWS = 3
_LENGTHS = (8, 64, 224)  # sizes to try for a variable axis, until the model accepts one
_WORDS = np.array([b"one", b"two three", b"the good news"], object)
# How far kernels for different batch sizes may differ, as a share of a row's largest value.
_TOLERANCES = {"TYPE_FP64": 1e-6, "TYPE_FP32": 2e-3, "TYPE_FP16": 1e-2, "TYPE_BF16": 5e-2}


def asks_for_batching(config: Config) -> bool:
    schedulers = config.keys() & {"dynamic_batching", "sequence_batching"}
    return bool(config["max_batch_size"] or schedulers)


def batched_if_independent(
    written: Config, config: Config, make_run: Callable[[], RunArrays], shapes: Shapes | None = None
) -> Config:
    """Takes `dynamic_batching` out of the completed `config` again, unless the model passes.

    If the configuration as it was `written` asks for batching, the model is not tested. `shapes`
    are those of one row of each input; without them, likely ones are tried.
    """
    if asks_for_batching(written) or "dynamic_batching" not in config:
        return config
    for tried in [shapes] if shapes else _likely_shapes(config):
        try:
            name = _changed_output(config, make_run(), tried)
        except Exception as error:  # the inputs are guesses, and any library may refuse them
            reason = f"it could not be tried on made-up rows: {error}"
        else:
            if name is None:
                return config
            reason = f"a row's {name!r} changes with the other rows"
            break
    report_unbatched(config, reason)
    return {field: value for field, value in config.items() if field != "dynamic_batching"}


def report_unbatched(config: Config, reason: str) -> None:
    log.info(
        "model %r runs each request alone, as %s; add dynamic_batching {} to batch it anyway",
        config["name"],
        reason,
    )


def _likely_shapes(config: Config) -> Iterator[Shapes]:
    dims = {
        one["name"]: configured_shape(one, config)[1:]
        for one in config["input"]
        if not one["optional"]
    }
    for length in _LENGTHS if any(-1 in one for one in dims.values()) else _LENGTHS[:1]:
        yield {name: tuple(length if n == -1 else n for n in one) for name, one in dims.items()}


def _changed_output(config: Config, run: RunArrays, shapes: Shapes) -> str | None:
    rows = min(_ROWS, config["max_batch_size"])
    types = {one["name"]: one["data_type"] for one in config["input"] + config["output"]}
    wanted = [one["name"] for one in config["output"]]
    inputs = {name: _synthetic_rows((rows, *shape), types[name]) for name, shape in shapes.items()}

    def outputs(part: slice) -> Arrays:
        given = run({name: array[part].copy() for name, array in inputs.items()}, wanted)
        return {name: on_host(array).copy() for name, array in given.items()}

    together = outputs(slice(rows))
    for row in (0, rows - 1):
        alone = outputs(slice(row, row + 1))
        for name, array in together.items():
            has_rows = array.shape[:1] == (rows,)
            if not has_rows or not _agree(array[row : row + 1], alone[name], types[name]):
                return name
    return None


def _synthetic_rows(shape: tuple[int, ...], data_type: str) -> NDArray[Any]:
    """Rows that differ widely. Integers may be indices, so they are 0 or 1, except for pixels."""
    if math.prod(shape) > MAX_SYNTHETIC_ELEMENTS:
        raise RunError(f"an input of shape {list(shape)} is too large")
    random = np.random.default_rng(shape)
    if data_type == "TYPE_STRING":
        return np.resize(_WORDS, shape[::-1]).T
    if data_type in _TOLERANCES:
        scales = np.reshape([1, 4, 0.25][: shape[0]], [-1] + [1] * (len(shape) - 1))
        values: NDArray[Any] = (scales * random.uniform(0.1, 1, shape)).astype(np.float32)
        if data_type == "TYPE_BF16":
            return (values.view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(CONFIGURED_DTYPES[data_type])
    integers = random.integers(256 if data_type == "TYPE_UINT8" else 2, size=shape)
    integers.reshape(shape[0], -1)[:, :1] = [[1], [0], [1]][: shape[0]]
    return integers.astype(CONFIGURED_DTYPES[data_type])


def _agree(one: NDArray[Any], other: NDArray[Any], data_type: str) -> bool:
    if one.shape != other.shape or data_type not in _TOLERANCES:
        return np.array_equal(one, other)
    if data_type == "TYPE_BF16":
        one, other = ((bits.astype(np.uint32) << 16).view(np.float32) for bits in (one, other))
    largest = float(np.abs(one[np.isfinite(one)]).max(initial=0))
    return np.allclose(one, other, 0, _TOLERANCES[data_type] * largest, equal_nan=True)
