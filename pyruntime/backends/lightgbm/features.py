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
    needs_codes: bool = False  # some columns' numbers are categories, but which is not known

    @classmethod
    def of(cls, booster: Any, allows_absent: bool = False) -> LightgbmFeatures:
        listed = booster.pandas_categorical or []
        categories = _categories(booster, listed) if listed else {}
        return cls(
            booster.num_feature(),
            booster.feature_name(),
            categories,
            takes_numbers=True,
            allows_absent=allows_absent,
            needs_codes=not categories and any(map(_could_pass_for_codes, listed)),
        )

    def arrange(self, table: Table) -> Any:
        if table.has_columns:
            if self.needs_codes:
                raise bad_request(
                    "the model has categories that are numbers, and does not say in which "
                    "columns; send one numeric input, with each category's code"
                )
            return super().arrange(self._renamed(table))
        array = super().arrange(table)
        # LightGBM rounds an array's integers to float32, but not those of a DataFrame.
        return array.astype(np.float64) if array.dtype.kind in "iu" and self._has_names else array

    @property
    def _has_names(self) -> bool:
        return self.names[0] != "Column_0"  # LightGBM makes up names for a bare array

    def _renamed(self, table: Table) -> Table:
        # LightGBM saves a name's spaces as underscores.
        arrays = {name.replace(" ", "_"): one for name, one in table.arrays.items()}
        if arrays.keys().isdisjoint(self.names):
            if not self._has_names and len(arrays) == self.count:
                arrays = dict(zip(self.names, arrays.values(), strict=True))
        elif self.allows_absent:
            arrays = dict.fromkeys(self.names, np.full(table.rows, np.nan)) | arrays
        return Table(arrays, has_columns=True)


def _could_pass_for_codes(values: list[Any]) -> bool:
    """Whether a column of these categories would be taken for codes, and so be misread."""
    return any(not isinstance(one, str) and one != code for code, one in enumerate(values))


def _categories(booster: Any, listed: list[list[Any]]) -> dict[int, _PandasCategories]:
    """By position. The model lists each pandas column's categories, but not which column it was.

    They are its categorical features, unless some were ordered, or others were named. Where the
    two lists do not fit each other, the result is empty.
    """
    text = booster.model_to_string(num_iteration=1)
    found = re.search(r"^\[categorical_feature: ([\d,]+)\]", text, re.MULTILINE)
    positions = sorted(map(int, found[1].split(","))) if found else []
    if len(positions) != len(listed):
        return {}
    # For a categorical feature, the codes that it was fitted on, such as -1:0:2:1.
    seen = text.partition("\nfeature_infos=")[2].partition("\n")[0].split()
    for position, values in zip(positions, listed, strict=True):
        if any(int(code) >= len(values) for code in seen[position].split(":") if code.isdigit()):
            return {}
    return {
        position: _PandasCategories({one: code for code, one in enumerate(values)}, values[0])
        for position, values in zip(positions, listed, strict=True)
        if values
    }
