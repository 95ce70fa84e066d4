"""Serves requests with a function of arrays: gather a batch, run it once, and scatter the rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime._worker import (
    InferenceRequest,
    InferenceResponse,
    Tensor,
    TritonError,
    array_of,
    bf16_tensor,
    count_copy,
)
from pyruntime.backends.base import Config

# By tensor name. BYTES is an object array of bytes, and BF16 is its bits as uint16.
Arrays = dict[str, NDArray[Any]]

# Computes the named outputs. It leaves its inputs unchanged, since they may be run again.
Run = Callable[[Arrays, Sequence[str]], Arrays]


class RunError(Exception):
    """A model could not compute these inputs. The client gets the message and the code."""

    def __init__(self, message: str, code: int = TritonError.INTERNAL) -> None:
        super().__init__(message)
        self.code = code


@dataclass(slots=True)
class _Call:
    inputs: Arrays
    wanted: set[str]

    @property
    def rows(self) -> int:
        return len(next(iter(self.inputs.values())))


class BatchRunner:
    """The `execute` of a backend whose model takes one array for each input.

    The scheduler batches only requests with the same inputs, and equal shapes past the first axis.
    """

    def __init__(self, config: Config, run: Run) -> None:
        self._run = run
        self._batches = config["max_batch_size"] > 0
        self._tensor_makers: dict[str, Callable[[str, NDArray[Any]], Tensor]] = {
            output["name"]: bf16_tensor if output["data_type"] == "TYPE_BF16" else Tensor
            for output in config["output"]
        }

    def execute(self, requests: Sequence[InferenceRequest]) -> list[InferenceResponse]:
        calls = [
            _Call(
                {tensor.name(): array_of(tensor) for tensor in request.inputs()},
                request.requested_output_names(),
            )
            for request in requests
        ]
        if self._batches and len(calls) > 1:
            try:
                return self._answer_together(calls)
            except RunError:
                pass  # Perhaps only one request is at fault, so each now runs alone.
        return [self._answer_alone(call) for call in calls]

    def _answer_alone(self, call: _Call) -> InferenceResponse:
        try:
            outputs = self._run(call.inputs, self._in_order(call.wanted))
            if self._batches:
                _check_rows(outputs, call.rows)
        except RunError as error:
            return InferenceResponse(error=TritonError(str(error), error.code))
        return self._response(outputs)

    def _answer_together(self, calls: list[_Call]) -> list[InferenceResponse]:
        wanted = {name for call in calls for name in call.wanted}
        outputs = self._run(_gather(calls), self._in_order(wanted))
        _check_rows(outputs, sum(call.rows for call in calls))
        responses = []
        start = 0
        for call in calls:
            end = start + call.rows
            share = {name: rows[start:end] for name, rows in outputs.items() if name in call.wanted}
            responses.append(self._response(share))
            start = end
        return responses

    def _in_order(self, wanted: set[str]) -> list[str]:
        return [name for name in self._tensor_makers if name in wanted]

    def _response(self, outputs: Arrays) -> InferenceResponse:
        makers = self._tensor_makers
        return InferenceResponse([makers[name](name, array) for name, array in outputs.items()])


def _gather(calls: list[_Call]) -> Arrays:
    batch = {
        name: np.concatenate([call.inputs[name] for call in calls]) for name in calls[0].inputs
    }
    # Gathering strings copies only references to them.
    count_copy(sum(array.nbytes for array in batch.values() if not array.dtype.hasobject))
    return batch


def _check_rows(outputs: Arrays, rows: int) -> None:
    for name, array in outputs.items():
        if array.shape[:1] != (rows,):
            raise RunError(
                f"output {name!r} has shape {list(array.shape)} for a batch of {rows}; its first "
                "dimension must be the batch's size, or the model needs max_batch_size: 0"
            )
