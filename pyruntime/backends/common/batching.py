"""Runs a batch of requests through a function of arrays, on the CPU or on a GPU.

The ONNX, PyTorch, TensorFlow and TensorRT backends each provide that function. `BatchRunner`
concatenates the requests' inputs, calls it once, and gives each request its rows of the outputs.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyruntime import _worker
from pyruntime._worker import DeviceArray, InferenceRequest, InferenceResponse, Tensor
from pyruntime.backends.base import Config
from pyruntime.backends.common.arrays import (
    MAX_SYNTHETIC_ELEMENTS,
    AnyArray,
    Arrays,
    check_rows,
    join,
    on_host,
    one_row,
    reshaped,
    split_rows,
)
from pyruntime.backends.common.errors import RunError, answer_each, bad_request, failure_of
from pyruntime.backends.common.model_tensors import (
    configured_shape,
    empty_output,
    is_ragged,
    scattered_outputs,
    states,
)
from pyruntime.backends.common.padded_layout import PaddedLayout
from pyruntime.common.datatypes import CONFIGURED_DTYPES

# Takes the inputs and the names of the wanted outputs, and returns those outputs. It may reuse
# their memory in its next call. If its backend `writes_inputs`, it may overwrite the inputs: a
# request is only retried after a batch of several, whose inputs were a copy.
RunArrays = Callable[[Arrays, Sequence[str]], Arrays]

_Sources = Sequence[NDArray[Any]]  # one input of each request


@dataclass(slots=True)
class _ArrayRequest:
    request: InferenceRequest
    inputs: Arrays
    wanted: set[str]

    @property
    def rows(self) -> int:
        return len(next(iter(self.inputs.values())))

    @property
    def has_no_rows(self) -> bool:
        for array in self.inputs.values():
            if array.shape[:1] != (0,):
                return False
        return bool(self.inputs)


class BatchRunner:
    """The `execute` of a backend whose model takes one array for each input.

    It relies on the scheduler to batch only requests that have the same inputs, with equal shapes
    past the first axis unless an input is ragged or padded. Several threads may call `execute` at
    once, if they may call `run`.
    """

    def __init__(
        self,
        config: Config,
        run: RunArrays,
        *,
        keeps_state: bool = False,
        device: int | None = None,
        input_buffers: dict[str, DeviceArray] | None = None,
    ) -> None:
        """`keeps_state` says that a run may change the model, so a failed one is never retried.

        With a `device`, `run` must take arrays both on that GPU and on the host. A batch is then
        gathered in the input's entry of `input_buffers`, if it has one that is large enough.
        """
        self._config = config
        self._run = run
        self._may_retry = not keeps_state
        self._batches = config["max_batch_size"] > 0
        self._ragged = _RaggedLayout(config, self._join) if is_ragged(config) else None
        self._padded = PaddedLayout.of(config)
        self._tensor_makers: dict[str, Callable[[str, NDArray[Any]], Tensor]] = {
            output["name"]: _worker.bf16_tensor if output["data_type"] == "TYPE_BF16" else Tensor
            for output in config["output"]
        }
        self._output_names = tuple(self._tensor_makers)
        self._device = device
        self._array_of = _worker.array_of if device is None else _array_where_it_is
        self._input_buffers = input_buffers or {}
        self._state_outputs = {state["output_name"] for state in states(config)}

    def execute(self, requests: Sequence[InferenceRequest]) -> list[InferenceResponse]:
        if len(requests) != 1 or self._ragged:
            run = functools.partial(self._answer, requests)
            return answer_each(requests, self._read, self._key, run, may_retry=self._may_retry)
        try:
            return [self._answer_lone(requests[0])]
        except Exception as error:
            return [failure_of(error)]

    def _answer_lone(self, request: InferenceRequest) -> InferenceResponse:
        """What `_answer` does for one request, in as little code as it can be.

        A real model empties the processor's caches, so each call and comprehension is slow.
        """
        inputs, rows = {}, 0
        for tensor in request.inputs():
            inputs[tensor.name()] = array = self._array_of(tensor)
        if inputs and array.shape:
            rows = len(array)
        if not rows:
            return self._answer([request], [self._read(request)])[0]
        names: Sequence[str] = self._output_names
        if len(names) > 1:  # a request asks for at least one
            names = self._in_order(request.requested_output_names())
        tensors = []
        for name, array in self._run(inputs, names).items():
            if self._batches and array.shape[:1] != (rows,):
                check_rows(name, array, rows)
            tensors.append(self._tensor_makers[name](name, array))
        return InferenceResponse(tensors)

    def _answer(
        self, requests: Sequence[InferenceRequest], batch: list[_ArrayRequest]
    ) -> list[InferenceResponse]:
        """Runs `batch`, which is some or all of `requests`."""
        if len(batch) > 1:
            # One copy of a whole output to the host costs less than one for each request.
            downloads = self._device is not None and not any(
                map(_worker.wants_device_outputs, requests)
            )
            results = self._run_together(batch, downloads)
            is_last = len(batch) == len(requests)
        else:
            (only,) = batch
            results = [self._without_rows(only) if only.has_no_rows else self._run_alone(only)]
            is_last = len(requests) == 1
        # A further run may reuse the outputs' memory before these responses are sent.
        return [self._response(one if is_last else _copied(one)) for one in results]

    def _read(self, request: InferenceRequest) -> _ArrayRequest:
        inputs = {tensor.name(): self._array_of(tensor) for tensor in request.inputs()}
        return _ArrayRequest(request, inputs, request.requested_output_names())

    def _key(self, request: _ArrayRequest) -> Hashable | None:
        if not self._batches or request.has_no_rows:
            return None
        return self._padded.key(request.inputs) if self._padded else True

    def _join(self, name: str, parts: Sequence[AnyArray]) -> AnyArray:
        if self._device is None or len(parts) == 1:
            return join(parts)
        dtype: np.dtype[Any] = parts[0].dtype
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject or not size:
            return join(parts)
        buffer = self._input_buffers.get(name)
        if buffer is not None and size <= buffer.nbytes:
            whole = buffer.view(shape, dtype)
        else:
            whole = _worker.device_empty(self._device, shape, dtype)
        _worker.gather(parts, whole)
        return whole

    def _in_order(self, wanted: set[str]) -> Sequence[str]:
        return [name for name in self._output_names if name in wanted]

    def _run_alone(self, request: _ArrayRequest) -> Arrays:
        if self._ragged:
            return self._run_together([request])[0]
        outputs = self._run(request.inputs, self._in_order(request.wanted))
        if self._batches:
            for name, array in outputs.items():
                check_rows(name, array, request.rows)
        return outputs

    def _without_rows(self, request: _ArrayRequest) -> Arrays:
        """Empty outputs. Many models fail on empty inputs, for example to reshape to [rows, -1]."""
        declared = [one for one in self._config["output"] if one["name"] in request.wanted]
        shapes = [configured_shape(one, self._config) for one in declared]
        if not self._batches:  # the first axis may not be rows, so try the model first
            try:
                return self._run_alone(request)
            except RunError:
                if not self._may_retry or any(shape[:1] != [-1] for shape in shapes):
                    raise
        # Run one row of zeros to learn the outputs' variable sizes. The row's size is limited,
        # because a client can give an empty array any width at no cost.
        row_size = sum(math.prod(array.shape[1:]) for array in request.inputs.values())
        if any(-1 in shape[1:] for shape in shapes) and row_size <= MAX_SYNTHETIC_ELEMENTS:
            row = {name: one_row(array, b"", 0) for name, array in request.inputs.items()}
            with contextlib.suppress(RunError):
                outputs = self._run_alone(_ArrayRequest(request.request, row, request.wanted))
                return {
                    name: np.empty((0, *one.shape[1:]), one.dtype) for name, one in outputs.items()
                }
        return {one["name"]: empty_output(one, self._config) for one in declared}

    def _run_together(self, batch: list[_ArrayRequest], downloads: bool = False) -> list[Arrays]:
        inputs = [request.inputs for request in batch]
        lengths = self._padded.differing_lengths(inputs) if self._padded else None
        padded = self._padded if lengths else None
        if self._ragged:
            joined = self._ragged.gather(inputs)
        else:
            joined = {}
            for name in inputs[0]:
                join_parts = padded.join if padded and padded.pads(name) else self._join
                joined[name] = join_parts(name, [one[name] for one in inputs])
        wanted = {name for request in batch for name in request.wanted}
        counts = [request.rows for request in batch] if self._batches else []
        results: list[Arrays] = [{} for _ in batch]
        for name, array in self._run(joined, self._in_order(wanted)).items():
            if downloads and name not in self._state_outputs:
                array = on_host(array)
            if self._ragged and name in self._ragged.scattered:
                parts = self._ragged.scatter(name, array, inputs)
            elif padded and lengths:
                parts = padded.split(name, array, counts, lengths)
            else:
                parts = split_rows(name, array, counts) if self._batches else [array]
            for request, result, part in zip(batch, results, parts, strict=True):
                if name in request.wanted:
                    result[name] = part
        return results

    def _response(self, outputs: Arrays) -> InferenceResponse:
        makers = self._tensor_makers
        return InferenceResponse([makers[name](name, array) for name, array in outputs.items()])


def _array_where_it_is(tensor: Tensor) -> AnyArray:
    array = _worker.device_array_of(tensor)
    return _worker.array_of(tensor) if array is None else array


def _copied(outputs: Arrays) -> Arrays:
    # A DeviceArray counts its own copies.
    _worker.count_copy(sum(one.nbytes for one in outputs.values() if isinstance(one, np.ndarray)))
    return {name: array.copy() for name, array in outputs.items()}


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


class _RaggedLayout:
    """Triton's ragged batching, in which inputs of differing shapes are flattened and concatenated.

    A `batch_input` tells the model where each request's elements are, and a `batch_output` is
    divided by an input's shapes.
    """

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
