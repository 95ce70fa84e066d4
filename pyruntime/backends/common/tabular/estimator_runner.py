"""Reads a tabular model's settings, and runs requests through the model.

Each output is the result of the model's method of the same name, such as `predict`.
"""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime._worker import InferenceRequest, InferenceResponse, Tensor, requested_outputs
from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.arrays import Arrays, cast, split_rows
from pyruntime.backends.common.errors import RunError, answer_each, bad_request
from pyruntime.backends.common.model_tensors import configured_shape, empty_output
from pyruntime.backends.common.parameters import (
    MLSERVER_SETTINGS,
    Parameters,
    input_content_types,
    mlserver_settings,
)
from pyruntime.backends.common.row_independence import report_unbatched
from pyruntime.backends.common.tabular.shortcuts import Method
from pyruntime.backends.common.tabular.tables import FeatureSchema, Table, decoded
from pyruntime.common.datatypes import CONFIGURED_DTYPES
from pyruntime.common.loose_elements import carried

_REQUESTS_IN_A_BATCH = 64
_NOT_MODELS = ("model-settings.json", "settings.json")
_KSERVE_OUTPUT = "output-0"


class TabularSettings:
    def __init__(self, config: Config, instance: Instance, suffixes: Sequence[str]) -> None:
        """`suffixes` are those that the model's file may have. The first is the default."""
        given = Parameters.of(config)
        parameters = mlserver_settings(config)["parameters"]
        named = config["default_model_filename"]
        uri = (parameters.get("uri") or "").removeprefix("file://")
        path = instance.version_folder / (uri or named)
        if not uri and named == f"model{suffixes[0]}" and not path.exists():
            path = instance.version_folder
        self.path = path if path.is_file() else _model_in(path, suffixes)
        self.default_method = given.get("predict_fn") or parameters["extra"].get("predict_fn", "")
        is_mlserver = MLSERVER_SETTINGS in given and not config["output"]
        # Whose names and shapes the outputs follow: "kserve", "mlserver", or nobody's.
        self.answers_as = given.get("answers_as", "mlserver" if is_mlserver else "")
        self.content_type = parameters.get("content_type") or ""  # for a request that names none
        self.threads = given.thread_count("thread_count", default=1)


def with_batching(
    config: Config, row_mixing_part: Callable[[], str | None] = lambda: None
) -> Config:
    """Turns on dynamic batching by default, unless `row_mixing_part` names one in the model."""
    size, is_schemaless = config["max_batch_size"], not config["input"]
    # With declared tensors, max_batch_size alone only limits the rows of one request.
    is_asked = config.keys() & {"dynamic_batching", "sequence_batching"} or (is_schemaless and size)
    if is_schemaless and not size:
        size = _REQUESTS_IN_A_BATCH
    if size > 1 and not is_asked and (part := row_mixing_part()):
        report_unbatched(config, f"its {part} may look across rows")
        return config
    config["max_batch_size"] = size
    if size > 1 and "sequence_batching" not in config:
        config.setdefault("dynamic_batching", {})
    return config


def _model_in(folder: Path, suffixes: Sequence[str]) -> Path:
    """The file named `model`, or else the only one with such a suffix."""
    if not folder.is_dir():
        raise LoadError(f"found no {folder}; put the model there, or name the right file")
    for suffix in suffixes:
        if (path := folder / f"model{suffix}").is_file():
            return path
    found = [
        path
        for path in sorted(folder.iterdir())
        if path.suffix in suffixes and path.name not in _NOT_MODELS and path.name[0] != "."
    ]
    if len(found) != 1:
        names = ", ".join(path.name for path in found) or "none"
        raise LoadError(
            f"{folder} must hold model{suffixes[0]}, or just one file that ends in "
            f"{' or '.join(suffixes)}; found {names}"
        )
    return found[0]


@dataclass(slots=True)
class _TableRequest:
    table: Table
    rows: int
    wanted: tuple[str, ...]  # empty for the default
    layout: Hashable  # the table's


class EstimatorRunner:
    def __init__(
        self,
        config: Config,
        settings: TabularSettings,
        methods: Mapping[str, Method],
        features: FeatureSchema,
    ) -> None:
        """The first of `methods` is the default, unless the settings name another."""
        self._config = config
        self._settings = settings
        self._features = features
        self._methods = dict(methods)
        self._default = settings.default_method or next(iter(methods))
        if self._default not in methods:
            raise LoadError(f"predict_fn is {self._default!r}, but the model has {list(methods)}")
        self._content_types = input_content_types(config)
        self._input_order = [one["name"] for one in config["input"]]
        self._declared = {one["name"]: one for one in config["output"]}
        self._ranks = {one["name"]: len(configured_shape(one, config)) for one in config["output"]}
        if len(self._declared) == 1 and not self._declared.keys() & methods:
            self._methods = dict.fromkeys(self._declared, methods[self._default])
        elif settings.answers_as == "kserve":
            self._methods[_KSERVE_OUTPUT] = methods[self._default]
            self._default = _KSERVE_OUTPUT
        for name, output in self._declared.items():
            if name not in self._methods:
                raise LoadError(
                    f"the model has no output {name!r}; where there are several, each is named "
                    f"for one of its methods: {list(methods)}"
                )
            if output["data_type"] == "TYPE_BF16":
                raise LoadError(f"output {name!r} cannot be TYPE_BF16; use TYPE_FP32")

    def execute(self, requests: Sequence[InferenceRequest]) -> list[InferenceResponse]:
        """Requests for the same outputs, whose tables differ only in length, run as one."""
        return answer_each(requests, self._read, self._key, self._answer)

    def _key(self, parsed: _TableRequest) -> Hashable | None:
        if "sequence_batching" in self._config:  # a model with state must not run a request twice
            return None
        return (parsed.layout, parsed.wanted) if parsed.rows else None

    def _read(self, request: InferenceRequest) -> _TableRequest:
        wanted = tuple(requested_outputs(request))
        for name in wanted:
            if name not in self._methods:
                raise bad_request(f"the model has no output {name!r}; it has {list(self._methods)}")
        tensors = request.inputs()
        settings, parameters = self._settings, request.parameters()
        content_type = settings.content_type
        if '"content_type"' in parameters:
            content_type = json.loads(parameters).get("content_type") or content_type
        if len(tensors) == 1 and content_type in ("", "np"):  # the usual request, kept short
            name = tensors[0].name()
            array = decoded(tensors[0], self._content_types.get(name, ""))
            if shape := array.shape:
                layout = name, array.dtype, shape[1:]
                return _TableRequest(Table({name: array}, False), shape[0], wanted, layout)
        if self._input_order:
            tensors.sort(key=lambda tensor: self._input_order.index(tensor.name()))
        default = content_type if content_type in ("base64", "datetime") else ""
        named = [
            (one.name(), decoded(one, self._content_types.get(one.name()) or default))
            for one in tensors
        ]
        table = Table.of(named, content_type == "pd", settings.answers_as == "kserve")
        return _TableRequest(table, table.rows, wanted, table.layout)

    def _answer(self, batch: list[_TableRequest]) -> list[InferenceResponse]:
        first = batch[0]
        if len(batch) == 1:
            outputs = (
                self._compute(first.table, first.wanted) if first.rows else self._no_rows(first)
            )
            tensors = [self._tensors(name, array)[0] for name, array in outputs.items()]
            return [InferenceResponse(tensors)]
        outputs = self._compute(Table.joined([parsed.table for parsed in batch]), first.wanted)
        counts = [parsed.rows for parsed in batch]
        shares = [self._tensors(name, array, counts) for name, array in outputs.items()]
        return [InferenceResponse(list(tensors)) for tensors in zip(*shares, strict=True)]

    def _no_rows(self, parsed: _TableRequest) -> Arrays:
        """Estimators refuse an empty table, so a synthetic row gives the outputs' shapes."""
        try:
            outputs = self._compute(self._features.example(parsed.table), parsed.wanted)
        except RunError:
            return {
                name: empty_output(self._declared[name], self._config)
                if name in self._declared
                else np.empty(0)
                for name in parsed.wanted or (self._default,)
            }
        return {name: array[:0] for name, array in outputs.items()}

    def _compute(self, table: Table, wanted: tuple[str, ...]) -> Arrays:
        outputs: Arrays = {}
        try:
            for name in wanted or (self._default,):
                # A transformer with `copy=False` overwrites its input, which the next method needs.
                own = table.copy() if len(wanted) > 1 else table
                result = self._methods[name](self._features.arrange(own))
                if not wanted and hasattr(result, "columns"):  # a DataFrame
                    return {str(column): result[column].to_numpy() for column in result.columns}
                outputs[name] = self._as_declared(name, _as_array(result))
        except RunError:
            raise
        except (ValueError, TypeError, LookupError) as error:  # how estimators refuse a table
            raise bad_request(_brief(error)) from None
        except Exception as error:
            raise RunError(_brief(error)) from None
        return outputs

    def _as_declared(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        if not (output := self._declared.get(name)):
            return array
        if array.ndim == 1 and self._ranks[name] == 2:
            array = array[:, np.newaxis]
        return cast(name, array, CONFIGURED_DTYPES[output["data_type"]])

    def _tensors(self, name: str, array: NDArray[Any], counts: Sequence[int] = ()) -> list[Tensor]:
        """An output for each request of a batch, with `counts` rows each, or else for one."""
        parameters = None
        if self._settings.answers_as == "mlserver":
            parameters = {"content_type": "np"}
            array = array[:, np.newaxis] if array.ndim == 1 else array
        if array.dtype.hasobject:
            parts = split_rows(name, array, counts) if counts else [array]
            return [Tensor(name, *carried(part, parameters or {})) for part in parts]
        if not counts:
            return [Tensor(name, array, parameters)]
        return [Tensor(name, part, parameters) for part in split_rows(name, array, counts)]


def _as_array(result: Any) -> NDArray[Any]:
    if type(result) is np.ndarray and result.ndim:
        return result
    if hasattr(result, "toarray"):  # sparse
        result = result.toarray()
    elif isinstance(result, list) and result and isinstance(result[0], np.ndarray):
        result = np.stack(result, axis=1)  # the probabilities of several targets, one array each
    array: NDArray[Any] = np.atleast_1d(result)
    return array


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\nStack trace:")[0]  # XGBoost's own
