"""Runs an ONNX Runtime session on a GPU, bound to arrays that are there.

An output whose shape is known beforehand is written straight into the pool. ONNX Runtime allocates
any other, and it is copied on its way out.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pyruntime._worker import DeviceArray, device_empty, device_view
from pyruntime.backends.base import Config
from pyruntime.backends.common.arrays import AnyArray, Arrays
from pyruntime.backends.common.device_batching import on_device, on_host
from pyruntime.backends.onnx.session import BFLOAT16, Runner, Session, Shapes, bf16_bits


class GpuRunner(Runner):
    """Not for a model with string inputs, which cannot be bound."""

    _min_bound_bytes = 1

    def __init__(self, session: Session, config: Config, device: int) -> None:
        super().__init__(session, config)
        self._device = device

    def _to_onnx(self, name: str, array: AnyArray) -> Any:
        if name in self._scalar_inputs or not array.nbytes:
            return super()._to_onnx(name, on_host(array))
        return on_device(array, self._device)

    def _run(self, feed: dict[str, Any], wanted: Sequence[str]) -> Arrays:
        return self._run_bound(feed, wanted, {})

    def _run_bound(self, feed: dict[str, Any], wanted: Sequence[str], shapes: Shapes) -> Arrays:
        device, binding = self._device, self._session.io_binding()
        for name, value in feed.items():
            if isinstance(value, DeviceArray):
                element = BFLOAT16 if name in self._bf16_inputs else value.dtype
                binding.bind_input(name, "cuda", device, element, value.shape, value.address)
            elif name in self._bf16_inputs:
                binding.bind_ortvalue_input(name, value)
            else:
                binding.bind_cpu_input(name, value)
        bound = {
            name: device_empty(device, shape, self._outputs[name].dtype)
            for name, shape in shapes.items()
        }
        for name in wanted:
            if (array := bound.get(name)) is not None:
                element = BFLOAT16 if name in self._bf16_outputs else array.dtype
                binding.bind_output(name, "cuda", device, element, array.shape, array.address)
            elif name in self._string_outputs:
                binding.bind_output(name)
            else:
                binding.bind_output(name, "cuda", device)

        binding.synchronize_inputs()  # binding may have begun to copy one to where its node runs
        self._session.run_with_iobinding(binding, self._options)  # it waits for its own stream

        return {
            name: self._array_of(name, value, bound.get(name))
            for name, value in zip(wanted, binding.get_outputs(), strict=True)
            if value.has_value()
        }

    def _array_of(self, name: str, value: Any, bound: DeviceArray | None) -> AnyArray:
        if name in self._string_outputs:
            return value.numpy()
        if value.device_name() != "cuda":
            return bf16_bits(value) if name in self._bf16_outputs else value.numpy()
        if bound is not None and value.data_ptr() == bound.address:
            return bound
        dtype = self._outputs[name].dtype
        return device_view(value, self._device, value.data_ptr(), value.shape(), dtype)
