"""Runs arrays through a PyTorch model. Inputs are passed without a copy; outputs are copied."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyruntime._worker import core_share, device_view
from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common.arrays import AnyArray, Arrays, on_device
from pyruntime.backends.common.batching import BatchRunner
from pyruntime.backends.common.builtin_backend import BuiltinBackend
from pyruntime.backends.common.errors import RunError
from pyruntime.backends.common.model_tensors import (
    configured_shape,
    keeps_own_state,
    model_inputs,
    scattered_outputs,
    with_sequence_tensors,
)
from pyruntime.backends.common.parameters import Parameters
from pyruntime.backends.common.torch_setup import set_threads, use_gpu
from pyruntime.backends.pytorch.formats import DATA_TYPES, model_path, open_program
from pyruntime.backends.pytorch.tensor_mapping import ResultPicker, input_positions, is_strings

# For each parameter, the function of torch._C that sets it.
_JIT_SWITCHES = {
    "ENABLE_JIT_EXECUTOR": "_jit_set_profiling_executor",
    "ENABLE_JIT_PROFILING": "_jit_set_profiling_mode",
    "ENABLE_TENSOR_FUSER": "_jit_set_texpr_fuser_enabled",
}


class PyTorchBackend(BuiltinBackend):
    # PyTorch has no read-only tensors, and `x.relu_()` on an input is common.
    writes_inputs = True

    def load(self, config: Config) -> None:
        config = with_sequence_tensors(config)
        path = model_path(self._instance.version_folder, config)
        inputs, scattered = model_inputs(config), scattered_outputs(config)
        outputs = [
            one | {"shape": [-1] if one["name"] in scattered else configured_shape(one, config)}
            for one in config["output"]
        ]
        for side, tensors in (("input", inputs), ("output", outputs)):
            for one in tensors:
                if one["data_type"] == "TYPE_STRING" and one["shape"].count(-1) > 1:
                    raise LoadError(
                        f"{side} {one['name']!r} has shape {one['shape']}, but strings travel as "
                        "a flat List[str], so only one axis may be variable; use dims: [1]"
                    )
        self._input_types = {tensor["name"]: tensor["data_type"] for tensor in inputs}
        self._outputs = {tensor["name"]: tensor for tensor in outputs}

        device = self._instance.device
        _apply_settings(config, device)
        infers = Parameters.of(config).boolean("INFERENCE_MODE", default=True)
        self._mode = torch.inference_mode if infers else torch.no_grad
        program = open_program(path, config, self._instance)
        # Triton's Python runtime passes tensors in the configuration's order, whatever their names.
        by_name = path.suffix != ".py" and config["runtime"] != "model.py"
        self._call = program.call
        self._positions = input_positions(config, program.arguments, by_name)
        self._picker = ResultPicker(config, by_name, by_path=program.is_exported)
        runner = BatchRunner(config, self.run, keeps_state=keeps_own_state(config), device=device)
        self.execute = runner.execute
        self.takes_device_inputs = device is not None
        self.is_thread_safe = program.is_thread_safe
        self._cores = torch.get_num_threads()

    def run(self, inputs: Arrays, wanted: Sequence[str]) -> Arrays:
        if (
            self.is_thread_safe
            and (threads := core_share(self._cores)[0]) != torch.get_num_threads()
        ):
            torch.set_num_threads(threads)  # OpenMP keeps that for each calling thread
        with self._mode():
            values = {
                position: _to_torch(inputs[name], self._input_types[name], self._instance.device)
                for name, position in self._positions.items()
                if name in inputs
            }
            try:
                result = self._call(values)
            except Exception as error:  # the model's code may raise anything
                raise RunError(f"PyTorch failed: {str(error).strip() or repr(error)}") from None
            return {
                name: _from_torch(value, self._outputs[name], self._instance.device)
                for name, value in self._picker.pick(result, wanted).items()
                if value is not None
            }


def _apply_settings(config: Config, device: int | None) -> None:
    """These settings are process-wide, which is safe as the process runs only this model."""
    given = Parameters.of(config)
    intra_op = given.thread_count("INTRA_OP_THREAD_COUNT", given.thread_count("NUM_THREADS"))
    inter_op = given.thread_count(
        "INTER_OP_THREAD_COUNT", given.thread_count("NUM_INTEROP_THREADS")
    )
    set_threads(intra_op, inter_op, config)
    for key, setter in _JIT_SWITCHES.items():
        if key in given:
            getattr(torch._C, setter)(given.boolean(key, default=True))
    optimizes = not given.boolean("DISABLE_OPTIMIZED_EXECUTION", default=False)
    torch._C._set_graph_executor_optimize(optimizes)
    if device is not None:
        use_gpu(device)
    if given.boolean("DISABLE_CUDNN", default=False):
        torch.backends.cudnn.enabled = False


def _to_torch(array: AnyArray, data_type: str, device: int | None) -> Any:
    if data_type == "TYPE_STRING":
        return array.ravel().tolist()  # TorchScript takes bytes for str
    if device is None:
        tensor = torch.from_numpy(array)
    elif array.nbytes:
        tensor = torch.from_dlpack(on_device(array, device))
    else:
        tensor = torch.from_numpy(array).cuda(device)
    return tensor.view(torch.bfloat16) if data_type == "TYPE_BF16" else tensor


def _from_torch(value: Any, output: Config, device: int | None) -> AnyArray:
    name, data_type, shape = output["name"], output["data_type"], output["shape"]
    if isinstance(value, torch.Tensor):
        found = DATA_TYPES.get(value.dtype, str(value.dtype))
    else:
        found = "TYPE_STRING" if is_strings(value) else f"a {type(value).__name__}"
    if found != data_type:
        raise RunError(
            f"output {name!r} is {data_type} in the configuration, but the model returned {found}"
        )
    try:
        if data_type == "TYPE_STRING":
            return np.array([text.encode() for text in value], object).reshape(shape)
        bits = value.detach().view(torch.uint16) if data_type == "TYPE_BF16" else value
        if device is not None and bits.get_device() == device and bits.numel():
            dense = bits.detach().resolve_neg().contiguous()
            dtype = str(dense.dtype).removeprefix("torch.")
            return device_view(dense, device, dense.data_ptr(), tuple(dense.shape) or (1,), dtype)
        array: NDArray[Any] = bits.numpy(force=True)
    except (RuntimeError, TypeError, ValueError) as error:  # a sparse tensor, say
        raise RunError(f"output {name!r} is not an array of shape {shape}: {error}") from None
    return array if array.ndim else array.reshape(1)
