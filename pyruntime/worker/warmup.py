"""Runs the `model_warmup` samples, which the server has validated, on one instance."""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime import _worker
from pyruntime.backends.base import Backend, Config, InferenceRequest, Instance, LoadError
from pyruntime.backends.common import model_tensors
from pyruntime.common.datatypes import CONFIGURED_DTYPES

log = logging.getLogger("pyruntime")

_START_AND_END = 3  # a request's flags
_RANDOM_INTEGERS = 128  # below this, which fits every type, and most tables of embeddings


def warm_up(backend: Backend, config: Config, instance: Instance) -> None:
    for sample in config["model_warmup"]:
        if not sample["batch_size"]:
            continue
        refused_calls = _worker.refused_calls()
        failed = f"failed to run warmup sample {sample['name']!r}"
        try:
            _run(backend, config, sample, instance.model_folder)
        except Exception as error:
            if _worker.refused_calls() > refused_calls:  # our limit, and no fault of the model's
                log.warning("%s, as a model cannot call others before it has loaded", failed)
            elif isinstance(error, LoadError):
                raise LoadError(f"{failed}: {error}") from None
            else:
                raise RuntimeError(f"{failed}: {type(error).__name__}: {error}") from error


def _run(backend: Backend, config: Config, sample: Config, folder: Path) -> None:
    """As in Triton, a batch is `batch_size` requests of one row each."""
    declared = {tensor["name"]: tensor for tensor in config["input"]}
    batch_axis = [1] if config["max_batch_size"] > 0 else []
    described = _initial_states(config, folder) | sample["inputs"]
    arrays = {
        name: _elements(name, given, folder / "warmup").reshape(
            batch_axis + _reshaped(given["dims"], declared.get(name, {}))
        )
        for name, given in described.items()
    }
    outputs = [tensor["name"] for tensor in model_tensors.with_sequence_tensors(config)["output"]]
    all_controls = list(model_tensors.controls(config))
    controls = [one for one in all_controls if one["name"] not in described]
    is_stateful = "sequence_batching" in config
    takes_text_ids = any(one["data_type"] == "TYPE_STRING" for one in all_controls)

    def request(number: int) -> InferenceRequest:
        """For a stateful model, each request is a whole sequence, so it leaves no state behind."""
        inputs = []
        for name, array in arrays.items():
            is_bf16 = described[name]["data_type"] == "TYPE_BF16"
            make = _worker.bf16_tensor if is_bf16 else _worker.Tensor
            inputs.append(make(name, array.copy()))  # the model may overwrite it
        for control in controls:
            value = control.get("true", b"%d" % number if takes_text_ids else number)
            dtype = CONFIGURED_DTYPES[control["data_type"]]
            inputs.append(_worker.Tensor(control["name"], np.full([*batch_axis, 1], value, dtype)))
        sequence = str(number) if takes_text_ids else number
        return InferenceRequest(
            model_name=config["name"],
            inputs=inputs,
            requested_output_names=outputs,
            correlation_id=sequence if is_stateful else 0,
            flags=_START_AND_END if is_stateful else 0,
        )

    is_decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
    for _ in range(max(1, sample["count"])):
        _execute(backend, [request(i + 1) for i in range(sample["batch_size"])], is_decoupled)


def _initial_states(config: Config, folder: Path) -> dict[str, Config]:
    """The initial values of the state inputs, in the form of a warm-up sample's `inputs`."""
    inputs = {}
    for state in model_tensors.states(config):
        initial = next(iter(state["initial_state"]), state)
        given = {"data_type": state["data_type"], "dims": [abs(size) for size in initial["dims"]]}
        if file := initial.get("data_file"):
            given["input_data_file"] = folder.absolute() / "initial_state" / file
        else:
            given["zero_data"] = True
        inputs[state["input_name"]] = given
    return inputs


def _execute(backend: Backend, requests: list[InferenceRequest], is_decoupled: bool) -> None:
    sinks = [_worker.discard_responses(request, is_decoupled) for request in requests]
    responses: object = backend.execute(requests[:])
    requests.clear()  # a sink stops waiting when nothing refers to its request
    if responses is None:
        responses = [None] * len(sinks)
    if not isinstance(responses, list | tuple) or len(responses) != len(sinks):
        raise LoadError(f"execute must return a list of {len(sinks)} InferenceResponse")
    for response, sink in zip(responses, sinks, strict=True):
        if response is None:  # it goes through the request's sender
            if (message := sink.wait()) is not None:
                raise LoadError(message)
        elif error := response.error():
            raise LoadError(error.message())


def _reshaped(shape: list[int], declared: Config) -> list[int]:
    if "reshape" not in declared:
        return shape
    variable = (size for size, dim in zip(shape, declared["dims"], strict=True) if dim == -1)
    return [next(variable) if dim == -1 else dim for dim in declared["reshape"]["shape"]]


def _elements(name: str, given: Config, data_folder: Path) -> NDArray[Any]:
    count, data_type = math.prod(given["dims"]), given["data_type"]
    dtype = CONFIGURED_DTYPES[data_type]
    if "input_data_file" in given:
        path = data_folder / given["input_data_file"]
        try:
            if dtype.hasobject:
                elements = _worker.deserialize_strings(path.read_bytes())
            else:
                elements = np.fromfile(path, dtype, count)
        except (OSError, _worker.TritonModelException) as error:
            raise LoadError(f"cannot read input {name!r} from {path}: {error}") from None
        if len(elements) != count:
            raise LoadError(
                f"input {name!r} needs {count} elements of {data_type}, "
                f"but {path} holds {len(elements)}"
            )
        return elements
    if dtype.hasobject:
        return np.full(count, b"", object)
    if "zero_data" in given:
        return np.zeros(count, dtype)

    random = np.random.default_rng()  # the global generator is the model's
    if data_type == "TYPE_BF16":
        return (random.random(count, np.float32).view(np.uint32) >> 16).astype(dtype)
    if dtype.kind == "f":
        return random.random(count).astype(dtype)
    return random.integers(2 if dtype.kind == "b" else _RANDOM_INTEGERS, size=count).astype(dtype)
