"""A request's tensors as the table that an estimator takes: one array, or named columns."""

from __future__ import annotations

import base64
import datetime
import functools
import json
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime._worker import Tensor, TritonModelException
from pyruntime.backends.common.arrays import MAX_SYNTHETIC_ELEMENTS, Arrays, join, one_row
from pyruntime.backends.common.errors import RunError, bad_request
from pyruntime.backends.common.tabular.categories import CategoricalColumn, of_booster
from pyruntime.common.loose_elements import JSON_CONTENT_TYPE, SENT_AS, objects


@dataclass(slots=True)
class Table:
    arrays: Arrays  # all with the same number of rows
    has_columns: bool  # each array is one column; otherwise there is one array

    @classmethod
    def of(
        cls, named: Sequence[tuple[str, NDArray[Any]]], wants_columns: bool, stacks: bool
    ) -> Table:
        """With `stacks`, columns of one shape [N, M] become N * M rows, as in KServe."""
        if not named:
            raise bad_request("the request has no input; send one tensor, or one for each column")
        arrays = dict(named)
        if len(arrays) < len(named):
            raise bad_request(f"each input needs a name of its own: {[name for name, _ in named]}")
        for name, array in named:
            if not array.ndim:
                raise bad_request(
                    f"input {name!r} has shape []; its first dimension is for the rows"
                )
        if len(arrays) == 1 and not wants_columns:
            return cls(arrays, has_columns=False)
        if stacks and len(arrays) > 1:
            arrays = _from_indexed(arrays) or arrays
        shape, *other_shapes = {array.shape for array in arrays.values()}
        if stacks and len(arrays) > 1 and len(shape) == 2 and not other_shapes:
            arrays = {name: array.ravel() for name, array in arrays.items()}
        rows = len(next(iter(arrays.values())))
        for name, array in arrays.items():
            if array.shape not in ((rows,), (rows, 1)):
                raise bad_request(
                    f"input {name!r} has shape {list(array.shape)}; as one column of a table of "
                    f"{rows} rows, it needs [{rows}] or [{rows}, 1]"
                )
        return cls({name: array.reshape(rows) for name, array in arrays.items()}, has_columns=True)

    @classmethod
    def joined(cls, tables: Sequence[Table]) -> Table:
        """Concatenates the rows of tables that have equal layouts."""
        first = tables[0]
        arrays = {name: join([one.arrays[name] for one in tables]) for name in first.arrays}
        return cls(arrays, first.has_columns)

    def copy(self) -> Table:
        return Table({name: array.copy() for name, array in self.arrays.items()}, self.has_columns)

    @property
    def rows(self) -> int:
        return len(next(iter(self.arrays.values())))

    @property
    def layout(self) -> Hashable:
        kinds = [(name, array.dtype, array.shape[1:]) for name, array in self.arrays.items()]
        return self.has_columns, *kinds


def _from_indexed(arrays: Arrays) -> Arrays | None:
    """KServe's columns, if all are as `to_dict` writes them: {"a": {"0": 1.5, "1": 2}}."""
    if not all(one.dtype.hasobject and one.ndim == 1 and len(one) for one in arrays.values()):
        return None
    columns: dict[str, list[Any]] = {name: [] for name in arrays}
    try:
        for texts in zip(*arrays.values(), strict=True):
            cells = [json.loads(text) for text in texts]
            if not all(isinstance(one, dict) for one in cells):
                return None
            index = dict.fromkeys(key for one in cells for key in one)
            for column, one in zip(columns.values(), cells, strict=True):
                column += (math.nan if one.get(key) is None else one[key] for key in index)
    except (ValueError, TypeError, RecursionError):
        return None
    return {name: objects(column, (len(column),)) for name, column in columns.items()}


@dataclass(frozen=True)
class FeatureSchema:
    """The columns that an estimator was fitted on, which a request's table must match."""

    count: int | None  # None for one that takes a list of texts
    names: list[str]  # empty unless it was a DataFrame
    categories: Mapping[int, CategoricalColumn]  # by position
    selects_by_name: bool = False  # it needs a DataFrame, not a plain array
    takes_numbers: bool = False  # it needs a numeric matrix
    reads_by_position: bool = False  # it would make a matrix of a DataFrame of numbers

    @classmethod
    def of_booster(cls, booster: Any) -> FeatureSchema:
        names = list(booster.feature_names or ())
        return cls(booster.num_features(), names, of_booster(booster), takes_numbers=True)

    def arrange(self, table: Table) -> Any:
        """The table as the estimator takes it: an array, a DataFrame or a list of texts."""
        if table.has_columns:
            if missing := [name for name in self.names if name not in table.arrays]:
                raise bad_request(
                    f"the inputs lack the columns {missing}, of the model's {self.names}"
                )
            columns = {name: table.arrays[name] for name in self.names or table.arrays}
            is_matrix = self.takes_numbers or (
                self.reads_by_position and all(one.dtype.kind in "fi" for one in columns.values())
            )
            return self._of_columns(columns, as_frame=not is_matrix)
        (array,) = table.arrays.values()
        if self.count is None and array.dtype.hasobject and array.shape[1:] in ((), (1,)):
            return array.ravel().tolist()
        if self.count == 1 and self.names and array.ndim == 1:
            array = array[:, np.newaxis]
        if array.shape[1:] != (self.count,):
            if self.takes_numbers:  # XGBoost would take absent features for missing values
                raise self._wrong_shape(array.shape)
            return array
        if array.dtype.hasobject or not self._passes_numbers:
            keys: Sequence[Any] = self.names or range(array.shape[1])
            return self._of_columns(dict(zip(keys, array.T, strict=True)), self.selects_by_name)
        return _frame(array, self.names) if self.selects_by_name else array

    @functools.cached_property
    def _passes_numbers(self) -> bool:
        return all(one.passes_numbers for one in self.categories.values())

    def example(self, like: Table) -> Table:
        """One row that the model is likely to take, for a table that has none."""
        if any(math.prod(one.shape[1:]) > MAX_SYNTHETIC_ELEMENTS for one in like.arrays.values()):
            raise bad_request("the table is too wide")
        arrays = {name: one_row(array, "1", 1) for name, array in like.arrays.items()}
        examples = {position: one.example for position, one in self.categories.items()}
        if like.has_columns:
            for position, name in enumerate(self.names or list(arrays)):
                if position in examples:
                    arrays[name] = np.array([examples[position]], object)
            return Table(arrays, has_columns=True)
        ((name, row),) = arrays.items()
        if self.count is None:
            row = np.array(["1"], object) if row.ndim == 1 else row
        elif examples or row.shape != (1, self.count):  # an empty list has no width to show
            row = np.array([[examples.get(index, 1.0) for index in range(self.count)]], object)
        return Table({name: row}, has_columns=False)

    def _of_columns(self, columns: dict[Any, NDArray[Any]], as_frame: bool) -> Any:
        if self.takes_numbers and len(columns) != self.count:
            raise self._wrong_shape((len(next(iter(columns.values()))), len(columns)))
        for position, (name, values) in enumerate(columns.items()):
            if categories := self.categories.get(position):
                columns[name] = categories.for_model(repr(name), values)
            elif self.takes_numbers:
                columns[name] = _numbers(name, values)
        if as_frame:
            return _frame({name: _typed(values) for name, values in columns.items()})
        return np.array(list(columns.values())).T

    def _wrong_shape(self, shape: tuple[int, ...]) -> RunError:
        return bad_request(f"the input has shape {list(shape)}; the model takes [-1, {self.count}]")


def _numbers(column: object, values: NDArray[Any]) -> NDArray[Any]:
    try:
        return values.astype(np.float64, copy=False)
    except (ValueError, TypeError) as error:
        raise bad_request(f"column {column!r} must hold numbers: {error}") from None


def _typed(values: NDArray[Any]) -> Any:
    """Lets pandas infer the type of a column of objects, unless that alters missing values."""
    if not values.dtype.hasobject:
        return values
    listed = values.tolist()
    if None not in listed and any(one == one for one in listed):
        return listed
    import pandas

    return pandas.Series(values, dtype=object)  # or None would become NaN


def _frame(values: Any, columns: list[str] | None = None) -> Any:
    import pandas  # slow to import, and most models are never sent columns

    return pandas.DataFrame(values, columns=columns)


def _datetime(element: bytes) -> datetime.datetime:
    return datetime.datetime.fromisoformat(element.decode().replace("Z", "+00:00"))


def _json(element: bytes) -> Any:
    value = json.loads(element.decode())
    return math.nan if value is None else value


# By content type: the decoder, and for error messages, what it expects.
_DECODERS: dict[str, tuple[Callable[[bytes], Any], str]] = {
    **dict.fromkeys(("str", "np", "pd"), (bytes.decode, "UTF-8 text")),
    "base64": (lambda element: base64.b64decode(element, validate=True), "base64"),
    "datetime": (_datetime, "a date in the form of ISO 8601"),
    JSON_CONTENT_TYPE: (_json, "JSON texts"),
}


def decoded(tensor: Tensor, default: str) -> NDArray[Any]:
    """Decodes by MLServer's content type, or else by `default`. A missing value becomes NaN."""
    name, parameters = tensor.name(), tensor.parameters()
    try:
        array = tensor.as_numpy()
    except TritonModelException:
        raise bad_request(f"input {name!r} is BF16; send it as FP32") from None
    content_type = parameters.get("content_type") or default or "np"
    if not array.dtype.hasobject:
        if content_type in ("base64", "datetime"):
            raise bad_request(
                f"input {name!r} has the content type {content_type}, which needs BYTES"
            )
        return array
    values = _decode(name, array.ravel().tolist(), str(content_type))
    if SENT_AS in parameters:  # mixed values came as JSON, whose strings still need decoding
        texts = [one.encode() if isinstance(one, str) else one for one in values]
        values = _decode(name, texts, str(parameters[SENT_AS] or default or "np"))
    return objects(values, array.shape)


def _decode(name: str, elements: list[Any], content_type: str) -> list[Any]:
    if content_type not in _DECODERS:
        raise bad_request(
            f"input {name!r} has the content type {content_type!r}; use one of "
            + ", ".join(_DECODERS)
        )
    decode, expected = _DECODERS[content_type]
    try:
        return [decode(one) if isinstance(one, bytes) else one for one in elements]
    except (ValueError, RecursionError) as error:
        raise bad_request(f"input {name!r} must be {expected}: {error}") from None
