"""A request's tensors as the table that an estimator takes: one array, or named columns."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime._worker import Tensor, TritonModelException
from pyruntime.backends.arrays import Arrays, join, refusal


@dataclass(frozen=True, slots=True)
class Table:
    arrays: Arrays  # each has as many rows
    has_columns: bool  # each array is one column; otherwise there is one array

    @classmethod
    def of(cls, tensors: Sequence[Tensor], wants_columns: bool, stacks: bool) -> Table:
        """If it `stacks`, columns of one shape [N, M] are N tables of M rows, as in KServe."""
        if not tensors:
            raise refusal("the request has no input; send one tensor, or one for each column")
        arrays = {tensor.name(): _values(tensor) for tensor in tensors}
        if len(arrays) < len(tensors):
            raise refusal(f"each input needs a name of its own: {[one.name() for one in tensors]}")
        if len(arrays) == 1 and not wants_columns:
            return cls(arrays, has_columns=False)
        shape, *other_shapes = {array.shape for array in arrays.values()}
        if stacks and len(arrays) > 1 and len(shape) == 2 and not other_shapes:
            arrays = {name: array.ravel() for name, array in arrays.items()}
        rows = len(next(iter(arrays.values())))
        for name, array in arrays.items():
            if array.shape not in ((rows,), (rows, 1)):
                raise refusal(
                    f"input {name!r} has shape {list(array.shape)}; as one column of a table of "
                    f"{rows} rows, it needs [{rows}] or [{rows}, 1]"
                )
        return cls({name: array.reshape(rows) for name, array in arrays.items()}, has_columns=True)

    @classmethod
    def joined(cls, tables: Sequence[Table]) -> Table:
        """Of tables with equal layouts."""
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
        kinds = ((name, array.dtype, array.shape[1:]) for name, array in self.arrays.items())
        return self.has_columns, *kinds


@dataclass(frozen=True)
class Features:
    """What an estimator remembers of the table that it was fitted on."""

    count: int | None  # None for one that takes a list of texts
    names: list[str]  # empty unless it was a DataFrame
    selects_by_name: bool  # a bare array will not do

    def arrange(self, table: Table) -> Any:
        if table.has_columns:
            if missing := [name for name in self.names if name not in table.arrays]:
                raise refusal(f"the inputs lack the columns {missing}, of the model's {self.names}")
            return _frame({name: table.arrays[name] for name in self.names or table.arrays})
        (array,) = table.arrays.values()
        if self.count is None and array.dtype.hasobject and array.shape[1:] in ((), (1,)):
            return array.ravel().tolist()
        if self.count == 1 and self.names and array.ndim == 1:
            array = array[:, np.newaxis]
        if self.selects_by_name and array.shape[1:] == (len(self.names),):
            return _frame(array, columns=self.names)
        return array


def _values(tensor: Tensor) -> NDArray[Any]:
    try:
        array = tensor.as_numpy()
        if array.dtype.hasobject:
            array = np.array([one.decode() for one in array.flat], object).reshape(array.shape)
    except TritonModelException:
        raise refusal(f"input {tensor.name()!r} is BF16; send it as FP32") from None
    except UnicodeDecodeError as error:
        raise refusal(f"input {tensor.name()!r} must be UTF-8 text: {error}") from None
    if not array.ndim:
        raise refusal(f"input {tensor.name()!r} has shape []; its first dimension is for the rows")
    return array


def _frame(values: Any, columns: list[str] | None = None) -> Any:
    import pandas  # slow to import, and most models are never sent columns

    return pandas.DataFrame(values, columns=columns)
