"""What a Python model imports as `triton_python_backend_utils`."""

import contextlib
import enum
import json
import logging
import operator
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pyruntime import _worker
from pyruntime._worker import InferenceRequest as InferenceRequest
from pyruntime._worker import InferenceResponse as InferenceResponse
from pyruntime._worker import Tensor as Tensor
from pyruntime._worker import TritonError as TritonError
from pyruntime._worker import TritonModelException as TritonModelException
from pyruntime._worker import get_input_tensor_by_name as get_input_tensor_by_name
from pyruntime._worker import get_output_tensor_by_name as get_output_tensor_by_name
from pyruntime.backends.base import Config
from pyruntime.backends.python.metrics import Metric as Metric
from pyruntime.backends.python.metrics import MetricFamily as MetricFamily
from pyruntime.backends.python.metrics import MetricKind as MetricKind
from pyruntime.common import syscalls
from pyruntime.common.datatypes import CONFIGURED_DTYPES
from pyruntime.ipc import child_rpc, control, logs
from pyruntime.ipc.control import CallError

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2

_REQUIRED_FIELDS = ("name", "data_type", "dims")


class MemoryType(enum.IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


TRITONSERVER_MEMORY_GPU = MemoryType.TRITONSERVER_MEMORY_GPU
TRITONSERVER_MEMORY_CPU = MemoryType.TRITONSERVER_MEMORY_CPU


@dataclass(frozen=True)
class PreferredMemory:
    """Where a model would like the outputs of its call."""

    preferred_memory_type: MemoryType
    preferred_device_id: int = 0

    def __post_init__(self) -> None:
        if self.preferred_memory_type not in list(MemoryType):
            raise TypeError(
                f"preferred_memory_type is {self.preferred_memory_type!r}; "
                "use TRITONSERVER_MEMORY_CPU or TRITONSERVER_MEMORY_GPU"
            )
        operator.index(self.preferred_device_id)


# In the order of their numbers, from 1.
TRITON_STRING_TO_NUMPY: dict[str, type] = {
    name: dtype.type for name, dtype in CONFIGURED_DTYPES.items() if name != "TYPE_BF16"
} | {"TYPE_BOOL": bool}
_TYPES_BY_NUMBER = dict(enumerate(TRITON_STRING_TO_NUMPY.values(), start=1))

_model_dir = ""
_model_dirs: set[str] = set()  # several, if steps are fused


def add_model_dir(folder: str) -> None:
    _model_dirs.add(folder)
    set_model_dir(folder)


def set_model_dir(folder: str) -> None:
    global _model_dir
    _model_dir = folder


def get_model_dir() -> str:
    if not _model_dir:  # in a child that was not forked
        set_model_dir(_model_dir_among(list(sys.path)))
    return _model_dir


@child_rpc.in_worker
def _model_dir_among(folders: list[str]) -> str:
    return next((one for one in folders if one in _model_dirs), _model_dir)


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    return _TYPES_BY_NUMBER.get(data_type)


def numpy_to_triton_type(data_type: DTypeLike) -> int | None:
    dtype = np.dtype(data_type)
    wanted = np.dtype(object) if dtype.kind in "SU" else dtype
    return next((number for number, kind in _TYPES_BY_NUMBER.items() if wanted == kind), None)


def get_input_config_by_name(model_config: Config, name: str) -> Config | None:
    return next((one for one in model_config.get("input", ()) if one["name"] == name), None)


def get_output_config_by_name(model_config: Config, name: str) -> Config | None:
    return next((one for one in model_config.get("output", ()) if one["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Config) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> bytes | None:
    return _worker.serialize_strings(input_tensor) if input_tensor.dtype.kind in "OSU" else None


def deserialize_bytes_tensor(encoded_tensor: bytes | NDArray[np.uint8]) -> NDArray[np.object_]:
    return _worker.deserialize_strings(bytes(encoded_tensor))


class Logger:
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR
    VERBOSE = logging.DEBUG

    @staticmethod
    def log(message: str, level: int = INFO) -> None:
        if level not in (Logger.INFO, Logger.WARNING, Logger.ERROR, Logger.VERBOSE):
            raise TypeError(f"level is {level!r}; use Logger.INFO, WARNING, ERROR or VERBOSE")
        _log(level, message)

    @staticmethod
    def log_info(message: str) -> None:
        _log(Logger.INFO, message)

    @staticmethod
    def log_warn(message: str) -> None:
        _log(Logger.WARNING, message)

    @staticmethod
    def log_error(message: str) -> None:
        _log(Logger.ERROR, message)

    @staticmethod
    def log_verbose(message: str) -> None:
        _log(Logger.VERBOSE, message)


def _log(level: int, message: object) -> None:
    if message is None:
        raise TypeError("the message to log must be text, not None")
    logs.write(level, message, depth=2)


@child_rpc.in_worker
def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    if not isinstance(config, str):
        raise TypeError(f"config must be JSON in a str, not {type(config).__name__}")
    if not isinstance(files, Mapping | None):
        raise TritonModelException(
            f"failed to load model {model_name!r}: files should be a dictionary of file paths and "
            f"file contents, not {type(files).__name__}"
        )
    with contextlib.ExitStack() as held:
        fds = {}
        for key, content in (files or {}).items():
            file = held.enter_context(os.fdopen(syscalls.memfd_create("pyruntime-upload"), "wb"))
            file.write(content)
            file.flush()
            fds[key] = file.fileno()
        _call("load model", "load_model", model_name, config=config, files=fds)


@child_rpc.in_worker
def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    if unload_dependents not in (True, False):
        raise TypeError(f"unload_dependents must be True or False, not {unload_dependents!r}")
    _call("unload model", "unload_model", model_name, dependents=bool(unload_dependents))


@child_rpc.in_worker
def is_model_ready(model_name: str, model_version: str = "") -> bool:
    if model_version is None:
        raise TypeError("model_version must be a str, not None; leave it out to mean any version")
    return bool(
        _call("check model readiness", "is_model_ready", model_name, version=str(model_version))
    )


def _call(doing: str, method: str, model_name: str | bytes, **arguments: Any) -> Any:
    if isinstance(model_name, bytes):  # as it is when it comes from a BYTES input
        model_name = model_name.decode()
    if not isinstance(model_name, str):
        raise TypeError(f"model_name must be a str, not {model_name!r}")
    try:
        return control.client.call(method, name=model_name, **arguments)
    except CallError as error:
        raise TritonModelException(f"Failed to {doing}: {error}") from None


class ModelConfig:
    """What `auto_complete_config` edits. A method raises ValueError if it contradicts the rest."""

    def __init__(self, model_config: str) -> None:
        self._model_config: Config = json.loads(model_config)  # published models use this name

    def as_dict(self) -> Config:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (declared := self._model_config["max_batch_size"]) > max_batch_size:
            self._refuse(
                f"the configuration has max_batch_size {declared}, "
                f"but the model takes at most {max_batch_size}"
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._model_config:
                self._refuse(f"it cannot set dynamic_batching: the configuration has {scheduler}")
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, (*_REQUIRED_FIELDS, "optional"))

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, _REQUIRED_FIELDS)

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, bool]) -> None:
        if unknown := sorted(transaction_policy_dict.keys() - {"decoupled"}):
            self._refuse(f"a transaction policy has only 'decoupled', not {unknown}")
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, wanted in transaction_policy_dict.items():
            if policy.setdefault(key, wanted) != wanted:
                self._refuse(f"{key} is {policy[key]} in the configuration, but {wanted} here")

    def _add(self, side: str, tensor: Mapping[str, Any], allowed: tuple[str, ...]) -> None:
        which = f"{side} {tensor['name']!r}" if "name" in tensor else f"an {side}"
        if unknown := [key for key in tensor if key not in allowed]:
            self._refuse(f"{which} contains property other than {list(allowed)}: {unknown}")
        for key in _REQUIRED_FIELDS:
            if key not in tensor:
                self._refuse(f"{which} is missing {key!r} property")
        tensor = {**tensor, "dims": list(tensor["dims"])}
        tensors = self._model_config[side]
        declared = next((one for one in tensors if one["name"] == tensor["name"]), None)
        if declared is None:
            tensors.append(tensor)
            return
        for key, wanted in tensor.items():
            if declared.get(key, wanted) not in (wanted, "TYPE_INVALID", []):
                self._refuse(
                    f"{which} has {key} {declared[key]} in the configuration, but {wanted} here"
                )
        declared.update(tensor)

    def _refuse(self, problem: str) -> NoReturn:
        raise ValueError(f"auto_complete_config of model {self._model_config['name']!r}: {problem}")
