"""Opens an ONNX Runtime session, and runs arrays through it.

ONNX Runtime allocates its outputs outside the pool, so they are copied on their way out. A large
output whose shape is known beforehand is bound to a NumPy array instead, which is born in the pool.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from pyruntime._worker import count_copy
from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common.arrays import Arrays, RunError, configured_shape, refusal, reshaped
from pyruntime.backends.common.ragged import is_ragged, scattered_outputs
from pyruntime.backends.common.signature import Port, Signature
from pyruntime.backends.onnx.settings import Settings

# Below this, setting up a binding costs about as much as the copy that it saves.
MIN_BOUND_BYTES = 1_000_000

BFLOAT16 = 16  # in onnx.TensorProto.DataType
_LOG_ERRORS = 3
_LOG_FATAL = 4

# A thread that spins takes a core from the pipeline's other steps. One that a model allows to spin
# still stops when its run ends.
_QUIET_THREADS = {
    "session.intra_op.allow_spinning": "0",
    "session.inter_op.allow_spinning": "0",
    "session.force_spinning_stop": "1",
}

Shapes = dict[str, tuple[int, ...]]


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        _prepare(settings.gpu_providers)
        providers = [*settings.gpu_providers.items(), "CPUExecutionProvider"]
        try:
            self.native = onnxruntime.InferenceSession(
                settings.path, _session_options(settings), providers
            )
        except Exception as error:  # ONNX Runtime's errors have no other base in common
            raise LoadError(f"ONNX Runtime cannot load {settings.path}: {error}") from None
        if failed := settings.gpu_providers.keys() - self.native.get_providers():
            raise LoadError(
                f"ONNX Runtime could not start its {min(failed)}, and has logged why; "
                "check its options, and that the versions of CUDA and cuDNN that it needs are here"
            )
        self.native.disable_fallback()  # or a run that fails on the GPU moves the model to the CPU
        self.signature = Signature(
            _ports(self.native.get_inputs()),
            _ports(self.native.get_overridable_initializers(), optional=True),
            _ports(self.native.get_outputs()),
        )
        self.run_options = onnxruntime.RunOptions()
        self.run_options.log_severity_level = _LOG_FATAL  # a run's error goes to its client
        for key, value in settings.run_entries.items():
            self.run_options.add_run_config_entry(key, value)


def _ports(arguments: list[Any], optional: bool = False) -> dict[str, Port]:
    ports = {}
    for one in arguments:
        is_optional = optional or one.type.startswith("optional")
        ports[one.name] = Port(one.name, one.type, tuple(one.shape), is_optional)
    return ports


def _prepare(gpu_providers: Collection[str]) -> None:
    if not gpu_providers:
        return
    if missing := set(gpu_providers) - set(onnxruntime.get_available_providers()):
        raise LoadError(
            f"this instance is for a GPU, but onnxruntime {onnxruntime.__version__} has no "
            f"{min(missing)}; install onnxruntime-gpu in its place, or use KIND_CPU"
        )
    if hasattr(onnxruntime, "preload_dlls"):  # since 1.21; it finds the CUDA that pip installed
        onnxruntime.preload_dlls()


def _session_options(settings: Settings) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ERRORS
    options.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, settings.graph_level
    )
    if settings.parallel:
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    options.intra_op_num_threads = settings.intra_op_threads
    options.inter_op_num_threads = settings.inter_op_threads
    options.enable_cpu_mem_arena = settings.mem_arena
    options.enable_mem_pattern = settings.mem_pattern
    for key, value in (_QUIET_THREADS | settings.session_entries).items():
        options.add_session_config_entry(key, value)
    for library in settings.op_libraries:
        options.register_custom_ops_library(library)
    return options


@dataclass(frozen=True)
class _Forecast:
    """An output's shape as the model declares it, which need not be true."""

    axes: list[int | tuple[str, int]]  # a size, or the input and axis that give it
    dtype: np.dtype[Any]

    def shape(self, inputs: Arrays) -> tuple[int, ...]:
        return tuple(
            [
                axis if isinstance(axis, int) else inputs[axis[0]].shape[axis[1]]
                for axis in self.axes
            ]
        )


def _forecasts(config: Config, signature: Signature) -> dict[str, _Forecast]:
    """For each output that can be bound, and whose every axis follows from the inputs."""
    required = [port for port in signature.inputs.values() if not port.optional]
    symbols = {
        size: (port.name, axis)
        for port in required
        for axis, size in enumerate(port.shape)
        if isinstance(size, str)
    }
    batched = [] if is_ragged(config) else [port for port in required if port.shape]
    scattered = scattered_outputs(config)
    forecasts = {}
    for tensor in config["output"]:
        port = signature.outputs[tensor["name"]]
        if port.optional or not port.shape or port.data_type == "TYPE_STRING":
            continue
        dims = port.dims if port.name in scattered else configured_shape(tensor, config)
        axes: list[int | tuple[str, int]] = [
            symbols.get(size, configured) if isinstance(size, str) else size or configured
            for size, configured in zip(port.shape, dims, strict=True)
        ]
        if config["max_batch_size"] > 0 and batched:
            axes[0] = (batched[0].name, 0)
        if -1 not in axes:
            forecasts[port.name] = _Forecast(axes, port.dtype)
    return forecasts


class Runner:
    """Runs a session on the tensors of a configuration that has been checked against it."""

    _min_bound_bytes = MIN_BOUND_BYTES

    def __init__(self, session: Session, config: Config) -> None:
        self._session = session.native
        self._options = session.run_options
        self._outputs = session.signature.outputs

        def typed(side: str, data_type: str) -> set[str]:
            return {tensor["name"] for tensor in config[side] if tensor["data_type"] == data_type}

        def scalars(side: str) -> dict[str, int]:
            """The rank of each scalar in the configuration, which gives it dims of 1."""
            ports = session.signature.ports(side)
            return {
                tensor["name"]: len(configured_shape(tensor, config))
                for tensor in config[side]
                if not ports[tensor["name"]].shape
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
        self._forecasts = {} if self._string_inputs else _forecasts(config, session.signature)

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
            outputs = self._run_in_pool(feed, wanted, large) if large else self._run(feed, wanted)
        except Exception as error:  # ONNX Runtime's errors have no other base in common
            raise RunError(f"ONNX Runtime failed: {error}") from None
        return {name: self._from_onnx(name, array) for name, array in outputs.items()}

    def _large_outputs(self, inputs: Arrays, wanted: Sequence[str]) -> Shapes:
        large = {}
        for name in wanted:
            if forecast := self._forecasts.get(name):
                shape = forecast.shape(inputs)
                if math.prod(shape) * forecast.dtype.itemsize >= self._min_bound_bytes:
                    large[name] = shape
        return large

    def _run(self, feed: dict[str, Any], wanted: Sequence[str]) -> Arrays:
        if not self._bf16_outputs.isdisjoint(wanted):
            return self._run_bound(feed, wanted, {})
        arrays = self._session.run(wanted, feed, self._options)
        return {name: one for name, one in zip(wanted, arrays, strict=True) if one is not None}

    def _run_in_pool(self, feed: dict[str, Any], wanted: Sequence[str], shapes: Shapes) -> Arrays:
        try:
            return self._run_bound(feed, wanted, shapes)
        except Exception:
            # Either the inputs are bad, and this fails too, or a declared shape is untrue.
            outputs = self._run(feed, wanted)
        for name, shape in shapes.items():
            if outputs[name].shape != shape:
                del self._forecasts[name]
        return outputs

    def _run_bound(self, feed: dict[str, Any], wanted: Sequence[str], shapes: Shapes) -> Arrays:
        binding = self._session.io_binding()
        for name, value in feed.items():
            if name in self._bf16_inputs:
                binding.bind_ortvalue_input(name, value)
            else:
                binding.bind_cpu_input(name, value)
        bound = {name: np.empty(shape, self._outputs[name].dtype) for name, shape in shapes.items()}
        for name in wanted:
            if (array := bound.get(name)) is None:
                binding.bind_output(name)
            else:
                element = BFLOAT16 if name in self._bf16_outputs else array.dtype
                binding.bind_output(name, "cpu", 0, element, array.shape, array.ctypes.data)

        self._session.run_with_iobinding(binding, self._options)

        outputs = {}
        for name, value in zip(wanted, binding.get_outputs(), strict=True):
            if not value.has_value():
                continue
            if name in bound and value.data_ptr() == bound[name].ctypes.data:
                outputs[name] = bound[name]
            else:
                outputs[name] = bf16_bits(value) if name in self._bf16_outputs else value.numpy()
        return outputs

    def _to_onnx(self, name: str, array: NDArray[Any]) -> Any:
        if name in self._scalar_inputs:
            array = _scalar(name, array)
        if name in self._string_inputs:
            return _decode(name, array)
        if name in self._bf16_inputs:
            return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, BFLOAT16)
        return array

    def _from_onnx(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        if name in self._scalar_outputs and not array.shape:
            array = reshaped(array, [1] * self._scalar_outputs[name])
        if name in self._string_outputs:
            return np.array([text.encode() for text in array.flat], object).reshape(array.shape)
        return array


def bf16_bits(value: Any) -> NDArray[np.uint16]:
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
        raise refusal(
            f"input {name!r} is a scalar in the model, so every row must have the same value"
        )
    return values[:1].reshape(())


def _decode(name: str, array: NDArray[Any]) -> NDArray[Any]:
    try:
        return np.array([data.decode() for data in array.flat], object).reshape(array.shape)
    except UnicodeDecodeError as error:
        raise refusal(f"input {name!r} must hold UTF-8, as all ONNX strings do: {error}") from None
