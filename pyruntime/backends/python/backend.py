"""The `python` backend's class, which imports a model.py and calls its `TritonPythonModel`."""

from __future__ import annotations

import functools
import importlib
import inspect
import json
import logging
import sys
from collections.abc import Callable
from types import CoroutineType
from typing import TYPE_CHECKING, Any, ClassVar

from pyruntime._worker import InferenceRequest, allow_rescheduling, pool_bytes
from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.parameters import Parameters
from pyruntime.backends.python import pb_utils
from pyruntime.ipc import child_rpc

log = logging.getLogger(__name__)

_COMPLETABLE = (
    "max_batch_size",
    "input",
    "output",
    "dynamic_batching",
    "sequence_batching",
    "model_transaction_policy",
)

if TYPE_CHECKING:
    from pyruntime.backends.python.async_execute import ModelLoop


class PythonBackend:
    writes_inputs: ClassVar[bool] = True

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self.is_ready: Callable[[], bool] | None = None
        child_rpc.listen()
        pb_utils.add_model_dir(str(instance.version_folder))
        sys.modules["triton_python_backend_utils"] = pb_utils
        sys.modules["c_python_backend_utils"] = pb_utils
        sys.path += [str(instance.version_folder), str(instance.model_folder)]

    def complete_config(self, config: Config) -> Config:
        model_class = self._import_class(config)
        if hasattr(model_class, "auto_complete_config"):
            answer = model_class.auto_complete_config(pb_utils.ModelConfig(json.dumps(config)))
            if not isinstance(answer, pb_utils.ModelConfig):
                raise LoadError(
                    f"auto_complete_config of model {config['name']!r} must return the "
                    f"pb_utils.ModelConfig that it is given, not {type(answer).__name__}"
                )
            config = config | {
                key: one for key, one in answer.as_dict().items() if key in _COMPLETABLE
            }
        if not config["input"] and not config["output"]:
            raise LoadError(
                f"{self._instance.model_folder}: a Python model needs a config.pbtxt that lists "
                "its inputs and outputs, or an auto_complete_config that adds them"
            )
        return config

    def load(self, config: Config) -> None:
        instance = self._instance
        self.takes_device_inputs = _takes_device_inputs(config)
        self._runs_in_background = pb_utils.using_decoupled_model_transaction_policy(config)
        if config.get("sequence_batching", {}).get("iterative_sequence"):
            allow_rescheduling()
            self._runs_in_background = False  # we must wait to learn if `execute` reschedules
        self._model = self._import_class(config)()
        if hasattr(self._model, "initialize"):
            self._model.initialize(
                {
                    "model_config": json.dumps(config),
                    "model_instance_kind": instance.group(config)["kind"].removeprefix("KIND_"),
                    "model_instance_name": instance.name,
                    "model_instance_device_id": str(instance.device or 0),
                    "model_repository": str(instance.model_folder),
                    "model_version": str(instance.version),
                    "model_name": instance.model_name,
                }
            )
        _let_cupy_use_pool()
        if hasattr(self._model, "is_ready"):
            self.is_ready = self._ask_if_ready
            if inspect.iscoroutinefunction(self._model.is_ready):
                _ = self._loop  # made now, or two threads might each make one

    def execute(self, requests: list[InferenceRequest]) -> Any:
        outcome = self._model.execute(requests)
        if type(outcome) is not CoroutineType:
            return outcome
        if self._runs_in_background:
            return self._loop.start(outcome, requests)
        return self._loop.wait_for(outcome)

    @functools.cached_property
    def _loop(self) -> ModelLoop:
        from pyruntime.backends.python.async_execute import ModelLoop  # asyncio is slow to import

        return ModelLoop(self._instance.model_name)

    def unload(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()

    def _ask_if_ready(self) -> bool:
        answer = self._model.is_ready()
        if isinstance(answer, CoroutineType):
            answer = self._loop.wait_for(answer)
        if not isinstance(answer, bool):
            raise TypeError(f"is_ready must return True or False, not {answer!r}")
        return answer

    def _import_class(self, config: Config) -> Any:
        """Import the file as a module of its version folder, so that relative imports work."""
        path = self._instance.version_folder / config["default_model_filename"]
        if not path.is_file():
            raise LoadError(f"{path}: no such file")
        module = importlib.import_module(f"{path.parent.name}.{path.stem}")
        model_class = getattr(module, "TritonPythonModel", None)
        if not hasattr(model_class, "execute"):
            raise LoadError(
                f"{path}: it must define a class TritonPythonModel with a method execute"
            )
        return model_class


def _takes_device_inputs(config: Config) -> bool:
    key = "FORCE_CPU_ONLY_INPUT_TENSORS"
    value = Parameters.of(config).get(key, "yes")
    if value not in ("yes", "no"):
        log.warning("parameter %r is %r, which is taken as 'yes'; write yes or no", key, value)
    return value == "no"


def _let_cupy_use_pool() -> None:
    """If the model uses CuPy with its default allocator, outputs are then made in the device pool.

    The same cannot be done for PyTorch, whose allocator keeps any memory that it is given.
    """
    if (cupy := sys.modules.get("cupy")) is None:
        return
    cuda = cupy.cuda
    own_allocator = cuda.get_allocator()
    if getattr(own_allocator, "__self__", None) is not cupy.get_default_memory_pool():
        return

    def allocate(size: int) -> Any:
        # The pool may wait for the GPU, which would spoil the capture of a CUDA graph.
        if size and not cuda.get_current_stream().is_capturing():
            device = cuda.runtime.getDevice()
            if (block := pool_bytes(device, size)) is not None:
                return cuda.MemoryPointer(cuda.UnownedMemory(block.address, size, block, device), 0)
        return own_allocator(size)

    cuda.set_allocator(allocate)
