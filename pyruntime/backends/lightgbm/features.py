"""Matches a request's columns and categories to those that a LightGBM model was fitted on."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime.backends.common.errors import bad_request
from pyruntime.backends.common.tabular.tables import FeatureSchema, Table


@dataclass(frozen=True)
class _PandasCategories:
    """A column that was a pandas category. As in LightGBM, an unknown value is a missing one."""

    codes: dict[Any, int]
    example: Any
    passes_numbers: bool = True  # a bare array holds codes, as it does for LightGBM itself

    def for_model(self, column: str, values: NDArray[Any]) -> NDArray[Any]:
        has_texts = isinstance(self.example, str)
        codes = []
        for one in values.tolist():
            if isinstance(one, str) and not has_texts:
                raise bad_request(
                    f"column {column} has {one!r:.100}, but its categories are numbers, such as "
                    f"{self.example!r}; send each column as an input of its own type"
                )
            is_code = has_texts and isinstance(one, int | float)
            codes.append(one if is_code else self.codes.get(one, math.nan))
        return np.array(codes, np.float64)


@dataclass(frozen=True)
class LightgbmFeatures(FeatureSchema):
    allows_absent: bool = False  # a column that a request leaves out holds missing values

    @classmethod
    def of(cls, booster: Any, allows_absent: bool = False) -> LightgbmFeatures:
        return cls(
            booster.num_feature(),
            booster.feature_name(),
            _categories(booster),
            takes_numbers=True,
            allows_absent=allows_absent,
        )

    def arrange(self, table: Table) -> Any:
        return super().arrange(self._renamed(table) if table.has_columns else table)

    def _renamed(self, table: Table) -> Table:
        # LightGBM saves a name's spaces as underscores, and makes up names for a bare array.
        arrays = {name.replace(" ", "_"): one for name, one in table.arrays.items()}
        if arrays.keys().isdisjoint(self.names):
            if self.names[0] == "Column_0" and len(arrays) == self.count:
                arrays = dict(zip(self.names, arrays.values(), strict=True))
        elif self.allows_absent:
            arrays = dict.fromkeys(self.names, np.full(table.rows, np.nan)) | arrays
        return Table(arrays, has_columns=True)


def _categories(booster: Any) -> dict[int, _PandasCategories]:
    """By position. The model lists each pandas column's categories, but not which column it was.

    They are its categorical features, unless some were ordered, or others were named as well.
    """
    if not (listed := booster.pandas_categorical):
        return {}
    text = booster.model_to_string(num_iteration=1)
    found = re.search(r"^\[categorical_feature: ([\d,]+)\]", text, re.MULTILINE)
    positions = sorted(map(int, found[1].split(","))) if found else []
    if len(positions) != len(listed):
        return {}
    return {
        position: _PandasCategories({one: code for code, one in enumerate(values)}, values[0])
        for position, values in zip(positions, listed, strict=True)
        if values
    }
