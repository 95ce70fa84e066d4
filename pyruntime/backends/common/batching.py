"""Serves requests with a function of arrays: gather a batch, run it once, and scatter the rows."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime._worker import (
    InferenceRequest,
    InferenceResponse,
    Tensor,
    array_of,
    bf16_tensor,
    count_copy,
)
from pyruntime.backends.base import Config
from pyruntime.backends.common.arrays import (
    MOST_MADE_UP_ELEMENTS,
    AnyArray,
    Arrays,
    RunError,
    check_rows,
    configured_shape,
    join,
    no_rows,
    split_rows,
)
from pyruntime.backends.common.failure_isolation import answer_each
from pyruntime.backends.common.ragged import RaggedLayout, is_ragged

# Computes the named outputs. It may overwrite its inputs if its backend `writes_inputs`: a request
# runs again only after a batch of several, which was a copy. It may reuse its outputs' memory.
Run = Callable[[Arrays, Sequence[str]], Arrays]


@dataclass(slots=True)
class _Call:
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

    The scheduler batches only requests with the same inputs, and, unless an input is ragged, equal
    shapes past the first axis.
    """

    def __init__(self, config: Config, run: Run, keeps_state: bool = False) -> None:
        """If a run may change the model itself, it `keeps_state`, and no run is repeated."""
        self._config = config
        self._run = run
        self._may_repeat = not keeps_state
        self._batches = config["max_batch_size"] > 0
        self._ragged = RaggedLayout(config, self._join) if is_ragged(config) else None
        self._tensor_makers: dict[str, Callable[[str, NDArray[Any]], Tensor]] = {
            output["name"]: bf16_tensor if output["data_type"] == "TYPE_BF16" else Tensor
            for output in config["output"]
        }

    def execute(self, requests: Sequence[InferenceRequest]) -> list[InferenceResponse]:
        def run(calls: list[_Call]) -> list[InferenceResponse]:
            if len(calls) > 1:
                shares = self._run_together(calls)
                is_last = len(calls) == len(requests)
            else:
                (call,) = calls
                shares = [self._without_rows(call) if call.has_no_rows else self._run_alone(call)]
                is_last = call.request is requests[-1]
            # Any further run comes before these responses are sent.
            return [self._response(share if is_last else _copied(share)) for share in shares]

        return answer_each(requests, self._read, self._key, run, may_repeat=self._may_repeat)

    def _read(self, request: InferenceRequest) -> _Call:
        inputs = {tensor.name(): self._array_of(tensor) for tensor in request.inputs()}
        return _Call(request, inputs, request.requested_output_names())

    def _key(self, call: _Call) -> bool | None:
        return True if self._batches and not call.has_no_rows else None

    def _array_of(self, tensor: Tensor) -> AnyArray:
        return array_of(tensor)

    def _join(self, name: str, parts: Sequence[AnyArray]) -> AnyArray:
        return join(parts)

    def _run_alone(self, call: _Call) -> Arrays:
        if self._ragged:
            return self._run_together([call])[0]
        outputs = self._run(call.inputs, self._in_order(call.wanted))
        if self._batches:
            for name, array in outputs.items():
                check_rows(name, array, call.rows)
        return outputs

    def _without_rows(self, call: _Call) -> Arrays:
        """Many a model fails on an empty tensor, as where it reshapes one to [rows, -1]."""
        declared = [one for one in self._config["output"] if one["name"] in call.wanted]
        empty = {one["name"]: no_rows(one, self._config) for one in declared}
        shapes = [configured_shape(one, self._config) for one in declared]
        if not self._batches:  # so its first axis need not be rows, and the model has the first say
            try:
                return self._run_alone(call)
            except RunError:
                if not self._may_repeat or any(shape[:1] != [-1] for shape in shapes):
                    raise
        # One row of zeros shows the variable sizes. An empty array can claim any width at no cost.
        row_size = sum(math.prod(array.shape[1:]) for array in call.inputs.values())
        if any(-1 in shape[1:] for shape in shapes) and row_size <= MOST_MADE_UP_ELEMENTS:
            row = {
                name: np.full(
                    (1, *array.shape[1:]), b"" if array.dtype.hasobject else 0, array.dtype
                )
                for name, array in call.inputs.items()
            }
            with contextlib.suppress(RunError):
                outputs = self._run_alone(_Call(call.request, row, call.wanted))
                return {
                    name: np.empty((0, *array.shape[1:]), array.dtype)
                    for name, array in outputs.items()
                }
        return empty

    def _run_together(self, calls: list[_Call]) -> list[Arrays]:
        inputs = [call.inputs for call in calls]
        if self._ragged:
            batch = self._ragged.gather(inputs)
        else:
            batch = {name: self._join(name, [one[name] for one in inputs]) for name in inputs[0]}
        wanted = {name for call in calls for name in call.wanted}
        counts = [call.rows for call in calls] if self._batches else []
        shares: list[Arrays] = [{} for _ in calls]
        for name, array in self._run(batch, self._in_order(wanted)).items():
            if self._ragged and name in self._ragged.scattered:
                parts = self._ragged.scatter(name, array, inputs)
            else:
                parts = split_rows(name, array, counts) if self._batches else [array]
            for call, share, part in zip(calls, shares, parts, strict=True):
                if name in call.wanted:
                    share[name] = part
        return shares

    def _in_order(self, wanted: set[str]) -> list[str]:
        return [name for name in self._tensor_makers if name in wanted]

    def _response(self, outputs: Arrays) -> InferenceResponse:
        makers = self._tensor_makers
        return InferenceResponse([makers[name](name, array) for name, array in outputs.items()])


def _copied(outputs: Arrays) -> Arrays:
    # A DeviceArray counts its own copies.
    count_copy(sum(one.nbytes for one in outputs.values() if isinstance(one, np.ndarray)))
    return {name: array.copy() for name, array in outputs.items()}
