"""Serves one signature of a TensorFlow SavedModel.

It runs in a session, as in Triton and TF Serving. `tf.saved_model.load` would rebuild the model's
Python objects, and refuses inputs whose names a Python parameter could not have.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common.arrays import Arrays
from pyruntime.backends.common.batching import BatchRunner
from pyruntime.backends.common.builtin_backend import BuiltinBackend
from pyruntime.backends.common.errors import RunError, bad_request
from pyruntime.backends.common.model_tensors import keeps_own_state, with_sequence_tensors
from pyruntime.backends.common.parameters import Parameters, default_threads
from pyruntime.backends.common.row_independence import batched_if_independent
from pyruntime.backends.common.signature import ModelSignature, TensorInfo, check, completed

_ELEMENT_TYPES = {"float32": "float", "float64": "double"}  # where ONNX's names differ
_BFLOAT16 = np.dtype(tf.bfloat16.as_numpy_dtype)


class TensorFlowBackend(BuiltinBackend):
    _model: _SavedModel | None = None

    def complete_config(self, config: Config) -> Config:
        model = self._open(config)
        if not config["input"] and model.inputs_of_any_rank:
            raise LoadError(
                f"the signature gives no shape for the inputs {model.inputs_of_any_rank}; "
                "list the inputs in config.pbtxt"
            )
        # TF Serving takes any number of rows, and does not batch unless it is told to.
        is_unlimited = Parameters.of(config).get("answers_as") == "kserve"
        size = 0 if is_unlimited else self._instance.default_max_batch_size
        filled = completed(config, model.signature, size)
        tried = batched_if_independent(config, filled, lambda: model.run)
        if tried != filled:
            self._model = None  # the trial may have changed its variables
        return tried

    def load(self, config: Config) -> None:
        config = with_sequence_tensors(config)
        model = self._open(config)
        check(config, model.signature)
        self.execute = BatchRunner(config, model.run, keeps_state=keeps_own_state(config)).execute

    def _open(self, config: Config) -> _SavedModel:
        if self._model is None:
            folder = self._instance.version_folder / config["default_model_filename"]
            self._model = _SavedModel(folder, config)
        return self._model


class _SavedModel:
    def __init__(self, folder: Path, config: Config) -> None:
        if not any((folder / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt")):
            raise LoadError(
                f"found no {folder}/saved_model.pb; put the SavedModel there, "
                "or set default_model_filename"
            )
        given = Parameters.of(config)
        threads = default_threads(config)
        options = tf.compat.v1.ConfigProto(
            device_count={"GPU": 0},
            allow_soft_placement=True,
            intra_op_parallelism_threads=given.thread_count("TF_NUM_INTRA_THREADS", threads),
            inter_op_parallelism_threads=given.thread_count("TF_NUM_INTER_THREADS", threads),
        )
        tf.get_logger().setLevel("ERROR")  # or it says that sessions are deprecated
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=options)
        tags = [given.get("TF_GRAPH_TAG") or "serve"]
        try:
            graph = tf.compat.v1.saved_model.load(self._session, tags, str(folder))
        except (OSError, ValueError, RuntimeError, tf.errors.OpError) as error:
            raise LoadError(f"cannot load {folder}: {error}") from None
        names = sorted(name for name in graph.signature_def if not name.startswith("__saved_model"))
        name = given.get("TF_SIGNATURE_DEF") or (names[0] if len(names) == 1 else "serving_default")
        if name not in names:
            raise LoadError(
                f"the SavedModel has no signature {name!r}; set the parameter TF_SIGNATURE_DEF to "
                f"one of {names}"
            )
        chosen = graph.signature_def[name]
        self.signature = ModelSignature(
            _tensor_infos(chosen.inputs), {}, _tensor_infos(chosen.outputs)
        )
        self.inputs_of_any_rank = sorted(
            name for name, one in chosen.inputs.items() if one.tensor_shape.unknown_rank
        )
        self._feeds = {name: one.name for name, one in chosen.inputs.items()}
        self._fetches = {name: one.name for name, one in chosen.outputs.items()}

    def run(self, inputs: Arrays, wanted: Sequence[str]) -> Arrays:
        feeds = {self._feeds[name]: self._fed(name, array) for name, array in inputs.items()}
        try:
            results = self._session.run([self._fetches[name] for name in wanted], feeds)
        except ValueError as error:
            raise bad_request(str(error)) from None
        except tf.errors.InvalidArgumentError as error:
            raise bad_request(_brief(error)) from None
        except tf.errors.OpError as error:
            raise RunError(_brief(error)) from None
        return dict(zip(wanted, map(_array, results), strict=True))

    def _fed(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        info = self.signature.inputs[name]
        if info.data_type == "TYPE_BF16":
            array = array.view(_BFLOAT16)
        # The protocol's form of a scalar has the shape [1].
        is_scalar = not info.shape and name not in self.inputs_of_any_rank
        return array.reshape(()) if is_scalar and array.size == 1 else array


def _tensor_infos(tensors: Mapping[str, Any]) -> dict[str, TensorInfo]:
    infos = {}
    for name, tensor in sorted(tensors.items()):
        kind = "sparse or ragged tensor"
        if tensor.name:
            element = tf.as_dtype(tensor.dtype).base_dtype.name
            kind = f"tensor({_ELEMENT_TYPES.get(element, element)})"
        shape = tuple(None if axis.size < 0 else axis.size for axis in tensor.tensor_shape.dim)
        infos[name] = TensorInfo(name, kind, shape, optional=False)
    return infos


def _array(result: Any) -> NDArray[Any]:
    array: NDArray[Any] = np.atleast_1d(
        np.array(result, object) if isinstance(result, bytes) else result
    )
    return array.view(np.uint16) if array.dtype == _BFLOAT16 else array


def _brief(error: Any) -> str:
    """Only the reason, without the stack traces that TensorFlow puts before and after it."""
    report = str(error.message).partition("\n\t [[")[0]
    return report.strip().rpartition("\n")[2]
