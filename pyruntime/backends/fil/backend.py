"""Serves a forest with the tensors, parameters and file names of Triton's `fil` backend."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common.arrays import Arrays
from pyruntime.backends.common.batching import BatchRunner
from pyruntime.backends.common.builtin_backend import BuiltinBackend
from pyruntime.backends.common.errors import bad_request
from pyruntime.backends.common.model_tensors import configured_shape
from pyruntime.backends.common.parameters import Parameters, default_threads
from pyruntime.backends.common.tabular.estimator_runner import with_batching
from pyruntime.backends.common.tabular.shortcuts import both_classes
from pyruntime.backends.fil.forests import Forest, load_forest

_FILENAMES = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
}

_Compute = Callable[[NDArray[Any]], NDArray[Any]]


class FilBackend(BuiltinBackend):
    def complete_config(self, config: Config) -> Config:
        return with_batching(config)

    def load(self, config: Config) -> None:
        given = Parameters.of(config)
        forest = self._open(config, given)
        shape = configured_shape(config["input"][0], config)
        if len(shape) < 2 or (-1 not in shape[1:] and math.prod(shape[1:]) != forest.features):
            raise LoadError(
                f"input 'input__0' has shape {shape} in the configuration, but the model takes "
                f"[-1, {forest.features}]"
            )
        self._features = forest.features
        self._outputs = {one["name"]: _output(one, config, forest) for one in config["output"]}
        batch_axis = [] if config["max_batch_size"] else [-1]
        given_outputs = [
            {"name": name, "data_type": "TYPE_FP32", "dims": [*batch_axis, *row_shape]}
            for name, (_, row_shape) in self._outputs.items()
        ]
        self.execute = BatchRunner(config | {"output": given_outputs}, self._run).execute
        self.is_thread_safe = True

    def _open(self, config: Config, given: Parameters) -> Forest:
        model_type = given.get("model_type", "xgboost")
        name = config["default_model_filename"] or _FILENAMES[model_type]
        if not (path := self._instance.version_folder / name).is_file():
            raise LoadError(
                f"found no {path}, for the model_type {model_type}; put the model there, or name "
                "its file in default_model_filename"
            )
        threads = given.thread_count("cpu_nthread", default_threads(config))
        if model_type == "lightgbm" and self._instance.divides_cores:
            # LightGBM keeps one count of threads for the whole process, and crashes if a call on
            # another thread raises it during a prediction.
            threads = 1
        forest = load_forest(path, model_type, given.boolean("predict_proba", False), threads)
        if forest.targets != 1:
            raise LoadError(f"{path} has {forest.targets} targets; the fil backend takes only one")
        return forest

    def _run(self, inputs: Arrays, wanted: Sequence[str]) -> Arrays:
        (table,) = inputs.values()
        if not len(table):
            raise bad_request("input 'input__0' has no rows")
        if table.size != len(table) * self._features:
            raise bad_request(
                f"input 'input__0' has shape {list(table.shape)}; the model takes "
                f"[-1, {self._features}]"
            )
        table = table.reshape(-1, self._features)
        outputs = {}
        for name in wanted:
            compute, row_shape = self._outputs[name]
            outputs[name] = compute(table).astype(np.float32, copy=False).reshape(-1, *row_shape)
        return outputs


def _output(output: Config, config: Config, forest: Forest) -> tuple[_Compute, list[int]]:
    """How to compute it, and the shape of one row of it."""
    name, shape = output["name"], configured_shape(output, config)
    dims = shape[1:] if shape[:1] == [-1] else shape
    if name == "output__0":
        compute, size = _prediction(forest, Parameters.of(config), math.prod(dims))
    elif forest.shapley_values:
        compute, size = forest.shapley_values, forest.classes * (forest.features + 1)
    else:
        raise LoadError(
            f"output {name!r} needs a model in XGBoost's JSON or UBJSON, or in LightGBM's text; "
            "save it so, or remove the output"
        )
    if dims == [-1]:
        return compute, [size]
    if math.prod(dims) != size or -1 in dims:
        raise LoadError(
            f"output {name!r} has shape {shape} in the configuration, but with these "
            f"parameters the model gives [-1, {size}]"
        )
    # Triton leaves out the axes of size 1.
    return compute, dims if "reshape" in output else [one for one in dims if one != 1]


def _prediction(forest: Forest, given: Parameters, declared_size: int) -> tuple[_Compute, int]:
    """How to compute `output__0`, and how many numbers it has for each row."""
    scores = forest.scores
    if not given.boolean("output_class", given.boolean("is_classifier", False)):
        return scores, forest.classes
    if given.boolean("predict_proba", False):
        if forest.classes == 1 and declared_size == 2:
            return lambda table: both_classes(scores(table).ravel()), 2
        return scores, forest.classes
    if forest.classes > 1:
        return lambda table: scores(table).argmax(axis=-1), 1
    threshold = np.float32(given.get("threshold", 0.5))
    return lambda table: scores(table).astype(np.float32, copy=False) > threshold, 1
