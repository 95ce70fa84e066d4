"""Serves an ONNX model through an ONNX Runtime session, on the CPU or on a GPU.

ONNX Runtime allocates its outputs outside the pool, so they must be copied when they are sent. To
avoid that, an output whose shape is known before the run is bound to an array in the pool.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from pyruntime._worker import DeviceArray, count_copy, device_empty, device_view
from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common.arrays import (
    AnyArray,
    Arrays,
    Shapes,
    address_of,
    on_device,
    on_host,
    reshaped,
)
from pyruntime.backends.common.batching import BatchRunner
from pyruntime.backends.common.builtin_backend import BuiltinBackend
from pyruntime.backends.common.errors import RunError, bad_request
from pyruntime.backends.common.model_tensors import (
    configured_shape,
    is_ragged,
    scattered_outputs,
    with_sequence_tensors,
)
from pyruntime.backends.common.padding_trial import padded_if_harmless
from pyruntime.backends.common.row_independence import batched_if_independent
from pyruntime.backends.common.signature import ModelSignature, check, completed
from pyruntime.backends.onnx.session import Session, session_key
from pyruntime.backends.onnx.session_pool import SessionPool

# On the CPU, setting up a binding for a smaller output costs about as much as the copy it saves.
_MIN_BOUND_BYTES = 1_000_000
_BFLOAT16 = 16  # in onnx.TensorProto.DataType

# An output's shape as the model declares it: each size, or the input and axis that give it. A run
# may still produce another.
_Axes = list[int | tuple[str, int]]


class OnnxBackend(BuiltinBackend):
    _session: Session | None = None
    _session_key: object = None

    def complete_config(self, config: Config) -> Config:
        if not (config["input"] and config["output"]):
            config = self._with_tensors(config)
        return padded_if_harmless(config, lambda: _OnnxRunner(self._open(config), config).run)

    def _with_tensors(self, config: Config) -> Config:
        session = self._open(config)
        filled = completed(config, session.signature, self._instance.default_max_batch_size)
        return batched_if_independent(config, filled, lambda: _OnnxRunner(session, filled).run)

    def load(self, config: Config) -> None:
        config = with_sequence_tensors(config)
        session = self._open(config)
        check(config, session.signature)
        # Strings cannot be bound, so a model that takes any is given all its inputs on the host.
        takes_strings = any(one["data_type"] == "TYPE_STRING" for one in config["input"])
        device = None if takes_strings else self._instance.device
        run = _OnnxRunner(session, config, device, session.pool).run
        self.execute = BatchRunner(config, run, device=device).execute
        self.takes_device_inputs = device is not None
        self.is_thread_safe = device is None

    def _open(self, config: Config) -> Session:
        key = session_key(config, self._instance)
        if self._session is None or key != self._session_key:
            self._session = None  # so that the weights are never in memory twice
            self._session, self._session_key = Session(config, self._instance), key
        return self._session


def _expected_outputs(config: Config, signature: ModelSignature) -> dict[str, _Axes]:
    """Covers each output that can be bound, and whose shape follows from those of the inputs."""
    required = [info for info in signature.inputs.values() if not info.optional]
    symbols = {
        size: (info.name, axis)
        for info in required
        for axis, size in enumerate(info.shape)
        if isinstance(size, str)
    }
    batched = [] if is_ragged(config) else [info for info in required if info.shape]
    scattered = scattered_outputs(config)
    expected = {}
    for tensor in config["output"]:
        info = signature.outputs[tensor["name"]]
        if info.optional or not info.shape or info.data_type == "TYPE_STRING":
            continue
        dims = info.dims if info.name in scattered else configured_shape(tensor, config)
        axes: _Axes = [
            symbols.get(size, configured) if isinstance(size, str) else size or configured
            for size, configured in zip(info.shape, dims, strict=True)
        ]
        if config["max_batch_size"] > 0 and batched:
            axes[0] = (batched[0].name, 0)
        if -1 not in axes:
            expected[info.name] = axes
    return expected


class _OnnxRunner:
    """Runs a session on the tensors of a configuration that has been checked against it."""

    def __init__(
        self,
        session: Session,
        config: Config,
        device: int | None = None,
        pool: SessionPool | None = None,
    ) -> None:
        """With a `device`, arrays are bound on that GPU. The model must then take no strings."""
        self._device = device
        self._min_bound_bytes = _MIN_BOUND_BYTES if device is None else 1
        self._session = session.native
        self._pool = pool
        self._options = session.run_options
        outputs = session.signature.outputs
        self._dtypes = {name: info.dtype for name, info in outputs.items() if info.is_servable}

        def typed(side: str, data_type: str) -> set[str]:
            return {tensor["name"] for tensor in config[side] if tensor["data_type"] == data_type}

        def scalars(side: str) -> dict[str, int]:
            """The rank of each scalar in the configuration, which gives it dims of 1."""
            infos = session.signature.tensors(side)
            return {
                tensor["name"]: len(configured_shape(tensor, config))
                for tensor in config[side]
                if not infos[tensor["name"]].shape
                and set(tensor["dims"]) == {1}
                and not tensor.get("allow_ragged_batch")
            }

        self._scalar_inputs = scalars("input")
        self._scalar_outputs = scalars("output")
        self._string_inputs = typed("input", "TYPE_STRING")
        self._string_outputs = typed("output", "TYPE_STRING")
        self._bf16_inputs = typed("input", "TYPE_BF16")
        self._bf16_outputs = typed("output", "TYPE_BF16")

        # Only a binding returns BF16, and a binding takes no strings.
        if self._string_inputs and self._bf16_outputs:
            raise LoadError(
                f"ONNX Runtime cannot return BF16 output {min(self._bf16_outputs)!r} from a model "
                f"with string input {min(self._string_inputs)!r}; cast the output to FP32"
            )
        self._expected = {} if self._string_inputs else _expected_outputs(config, session.signature)

    def run(self, inputs: Arrays, wanted: Sequence[str]) -> Arrays:
        # For an output that is one of the graph's inputs, ONNX Runtime leaves a bound array
        # unwritten, and some versions return a view that does not keep the input alive.
        computed = [name for name in wanted if name not in inputs]
        outputs = inputs | self._compute(inputs, computed) if computed else inputs
        return {name: outputs[name] for name in wanted if name in outputs}

    def _compute(self, inputs: Arrays, wanted: Sequence[str]) -> Arrays:
        large = self._large_outputs(inputs, wanted)
        feed = {name: self._to_onnx(name, array) for name, array in inputs.items()}
        try:
            if self._pool:
                outputs = self._pool.run(self._run_on, feed, wanted, large)
            else:
                outputs = self._run_on(self._session, feed, wanted, large)
        except Exception as error:  # ONNX Runtime's errors have no other base in common
            raise RunError(f"ONNX Runtime failed: {error}") from None
        return {name: self._from_onnx(name, array) for name, array in outputs.items()}

    def _large_outputs(self, inputs: Arrays, wanted: Sequence[str]) -> Shapes:
        large = {}
        for name in wanted:
            if axes := self._expected.get(name):
                shape = [
                    one if isinstance(one, int) else inputs[one[0]].shape[one[1]] for one in axes
                ]
                if math.prod(shape) * self._dtypes[name].itemsize >= self._min_bound_bytes:
                    large[name] = tuple(shape)
        return large

    def _run(self, session: Any, feed: dict[str, Any], wanted: Sequence[str]) -> Arrays:
        if self._device is not None or not self._bf16_outputs.isdisjoint(wanted):
            return self._run_bound(session, feed, wanted, {})
        arrays = session.run(wanted, feed, self._options)
        return {name: one for name, one in zip(wanted, arrays, strict=True) if one is not None}

    def _run_on(
        self, session: Any, feed: dict[str, Any], wanted: Sequence[str], shapes: Shapes
    ) -> Arrays:
        """`shapes` are those expected of the outputs that are worth binding."""
        if not shapes:
            return self._run(session, feed, wanted)
        try:
            return self._run_bound(session, feed, wanted, shapes)
        except Exception:
            # Either the inputs are bad, and this fails too, or a declared shape is untrue.
            outputs = self._run(session, feed, wanted)
        for name, shape in shapes.items():
            if outputs[name].shape != shape:
                self._expected.pop(name, None)
        return outputs

    def _run_bound(
        self, session: Any, feed: dict[str, Any], wanted: Sequence[str], shapes: Shapes
    ) -> Arrays:
        """Runs with an IO binding. The outputs in `shapes` are written straight into the pool."""
        device, binding = self._device, session.io_binding()
        location = ("cpu", 0) if device is None else ("cuda", device)
        for name, value in feed.items():
            if isinstance(value, DeviceArray):
                element = _BFLOAT16 if name in self._bf16_inputs else value.dtype
                binding.bind_input(name, *location, element, value.shape, value.address)
            elif name in self._bf16_inputs:
                binding.bind_ortvalue_input(name, value)
            else:
                binding.bind_cpu_input(name, value)
        empty = np.empty if device is None else functools.partial(device_empty, device)
        bound = {name: empty(shape, self._dtypes[name]) for name, shape in shapes.items()}
        for name in wanted:
            if (array := bound.get(name)) is not None:
                element = _BFLOAT16 if name in self._bf16_outputs else array.dtype
                binding.bind_output(name, *location, element, array.shape, address_of(array))
            elif name in self._string_outputs:
                binding.bind_output(name)
            else:
                binding.bind_output(name, *location)

        if device is not None:
            binding.synchronize_inputs()  # binding may have begun to copy an input to the GPU
        session.run_with_iobinding(binding, self._options)  # it waits for its own stream

        return {
            name: self._output_array(name, value, bound.get(name))
            for name, value in zip(wanted, binding.get_outputs(), strict=True)
            if value.has_value()
        }

    def _output_array(self, name: str, value: Any, bound: AnyArray | None) -> AnyArray:
        if name in self._string_outputs:
            return value.numpy()
        if bound is not None and value.data_ptr() == address_of(bound):
            return bound
        if self._device is not None and value.device_name() == "cuda":
            dtype = self._dtypes[name]
            return device_view(value, self._device, value.data_ptr(), value.shape(), dtype)
        return _bf16_bits(value) if name in self._bf16_outputs else value.numpy()

    def _to_onnx(self, name: str, array: AnyArray) -> Any:
        if name in self._scalar_inputs:
            array = _scalar(name, on_host(array))
        elif self._device is not None:
            if array.nbytes:
                return on_device(array, self._device)
            array = on_host(array)
        if name in self._string_inputs:
            try:
                return np.array([one.decode() for one in array.flat], object).reshape(array.shape)
            except UnicodeDecodeError as error:
                problem = f"input {name!r} must hold UTF-8, as all ONNX strings do: {error}"
                raise bad_request(problem) from None
        if name in self._bf16_inputs:
            return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, _BFLOAT16)
        return array

    def _from_onnx(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        if name in self._scalar_outputs and not array.shape:
            array = reshaped(array, [1] * self._scalar_outputs[name])
        if name in self._string_outputs:
            return np.array([text.encode() for text in array.flat], object).reshape(array.shape)
        return array


def _bf16_bits(value: Any) -> NDArray[np.uint16]:
    """A copy, since an OrtValue of this type offers no view."""
    bits = np.empty(value.shape(), np.uint16)
    if bits.size:
        ctypes.memmove(bits.ctypes.data, value.data_ptr(), bits.nbytes)
        count_copy(bits.nbytes)
    return bits


def _scalar(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """The one value of a scalar input, which every row of a batch carries."""
    values = array.reshape(-1)
    if values.size > 1 and (values != values[:1]).any():
        raise bad_request(
            f"input {name!r} is a scalar in the model, so every row must have the same value"
        )
    return values[:1].reshape(())
