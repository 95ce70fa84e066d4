"""Batches for a model on a GPU, whose arrays may each be on that GPU or on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyruntime._worker import (
    DeviceArray,
    InferenceRequest,
    InferenceResponse,
    Tensor,
    array_of,
    device_array_of,
    device_empty,
    gather,
    to_device,
    to_host,
    wants_device_outputs,
)
from pyruntime.backends.base import Config
from pyruntime.backends.common.arrays import AnyArray, Arrays, join
from pyruntime.backends.common.batching import BatchRunner, Run
from pyruntime.backends.common.sequences import states

_ALIGNMENT = 256  # cudaMalloc's, which libraries' kernels count on


def on_device(array: AnyArray, device: int) -> DeviceArray:
    """The array itself, unless it is elsewhere or a library would find it misaligned."""
    placed = to_device(array, device)
    return placed.copy() if placed.address % _ALIGNMENT else placed


def on_host(array: AnyArray) -> AnyArray:
    return to_host(array) if isinstance(array, DeviceArray) else array


class DeviceBatchRunner(BatchRunner):
    """`buffers` holds, by input, where the model would like a batch that fits to be gathered."""

    def __init__(
        self,
        config: Config,
        run: Run,
        device: int,
        buffers: dict[str, DeviceArray] | None = None,
        keeps_state: bool = False,
    ) -> None:
        super().__init__(config, self._run_and_fetch, keeps_state)
        self._run_on_device = run
        self._device = device
        self._buffers = buffers or {}
        self._states = {state["output_name"] for state in states(config)}
        self._fetches = False

    def execute(self, requests: Sequence[InferenceRequest]) -> list[InferenceResponse]:
        # One copy of a whole output costs less than one for each request.
        self._fetches = len(requests) > 1 and not any(map(wants_device_outputs, requests))
        return super().execute(requests)

    def _run_and_fetch(self, inputs: Arrays, wanted: Sequence[str]) -> Arrays:
        outputs = self._run_on_device(inputs, wanted)
        if not self._fetches:
            return outputs
        return {
            name: array if name in self._states else on_host(array)
            for name, array in outputs.items()
        }

    def _array_of(self, tensor: Tensor) -> AnyArray:
        array = device_array_of(tensor)
        return array_of(tensor) if array is None else array

    def _join(self, name: str, parts: Sequence[AnyArray]) -> AnyArray:
        dtype: np.dtype[Any] = parts[0].dtype
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        size = math.prod(shape) * dtype.itemsize
        if len(parts) == 1 or dtype.hasobject or not size:
            return join(parts)
        buffer = self._buffers.get(name)
        if buffer is not None and size <= buffer.nbytes:
            whole = buffer.view(shape, dtype)
        else:
            whole = device_empty(self._device, shape, dtype)
        gather(parts, whole)
        return whole
