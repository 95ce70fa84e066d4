"""Finds a fitted model's categorical columns, and converts a request's values for them.

Without this, wrong values would be misread silently: an encoder that knows the number 2 treats the
text "2" as an unknown category, and XGBoost takes any number as a category's code.
"""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pyruntime.backends.common.errors import bad_request
from pyruntime.common.loose_elements import objects


class CategoricalColumn(Protocol):
    @property
    def example(self) -> Any:
        """A value that the column takes."""

    @property
    def passes_numbers(self) -> bool:
        """Whether an array of numbers is right as it is."""

    def for_model(self, column: str, values: NDArray[Any]) -> NDArray[Any]:
        """The values as the model must get them. Refuses those that it would misread."""


def _is_nan(value: object) -> bool:
    return isinstance(value, float | np.floating) and math.isnan(value)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number | np.bool_)


def _as_text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


@dataclass(frozen=True)
class _SklearnColumn:
    """A column of one of scikit-learn's encoders, whose categories are all texts or all numbers."""

    example: Any
    missing: float | None  # how a missing value was written in the training data

    @property
    def passes_numbers(self) -> bool:
        return not isinstance(self.example, str)

    def for_model(self, column: str, values: NDArray[Any]) -> NDArray[Any]:
        takes_text = not self.passes_numbers
        if not takes_text and not values.dtype.hasobject:
            return values
        given = [_as_text(one) for one in values.tolist()]
        for one in given:
            if not (_is_nan(one) or (isinstance(one, str) if takes_text else _is_number(one))):
                raise bad_request(
                    f"column {column} has {one!r:.100}, but its categories are "
                    f"{'texts' if takes_text else 'numbers'}, such as {self.example!r}; send each "
                    "column as an input of its own type"
                )
        return objects((self.missing if _is_nan(one) else one for one in given), values.shape)


def of_estimator(model: Any, positions: Sequence[int]) -> dict[int, _SklearnColumn]:
    """By position, the columns that reach an encoder as they came, or through an imputer."""
    found: dict[int, _SklearnColumn] = {}
    if not type(model).__module__.startswith("sklearn."):
        return found
    if getattr(model, "n_features_in_", len(positions)) != len(positions):
        return found  # an imputer before it has dropped columns
    # Histogram gradient boosting keeps its encoder in `_preprocessor`.
    if (inner := vars(model).get("best_estimator_", vars(model).get("_preprocessor"))) is not None:
        return of_estimator(inner, positions)
    if hasattr(model, "steps"):
        steps = [step for _, step in model.steps if step not in (None, "passthrough")]
        imputers = list(itertools.takewhile(_is_imputer, steps))
        found = of_estimator(steps[len(imputers)], positions) if steps[len(imputers) :] else {}
        if imputers and imputers[0].missing_values is None:
            return {place: replace(one, missing=None) for place, one in found.items()}
    elif hasattr(model, "transformers_"):
        for name, transformer, _ in model.transformers_:
            indices = model._transformer_to_input_indices[name]
            found |= of_estimator(transformer, [positions[index] for index in indices])
    elif len(getattr(model, "categories_", ())) == len(positions):
        for position, categories in zip(positions, getattr(model, "categories_", ()), strict=True):
            listed = categories.tolist()
            known = [one for one in listed if one is not None and not _is_nan(one)]
            if known and (all(isinstance(c, str) for c in known) or all(map(_is_number, known))):
                is_none = None in listed and not any(map(_is_nan, listed))
                found[position] = _SklearnColumn(known[0], None if is_none else math.nan)
    return found


def _is_imputer(step: Any) -> bool:
    """Excludes one that adds indicator columns, since those could hide that it dropped others."""
    if type(step).__name__ != "SimpleImputer":
        return False
    return step.indicator_ is None or not len(step.indicator_.features_)


@dataclass(frozen=True)
class _XgboostColumn:
    """An XGBoost column, which takes codes. If its categories are texts, a number is a code."""

    codes: dict[Any, int]
    example: Any
    hint: str = ""
    passes_numbers: bool = False

    def for_model(self, column: str, values: NDArray[Any]) -> NDArray[Any]:
        try:
            codes = [one if _is_nan(one) else self.codes[_as_text(one)] for one in values.tolist()]
        except KeyError as error:
            raise bad_request(
                f"column {column} has {error.args[0]!r:.100}, which is none of the categories that "
                f"the model was fitted on, such as {self.example!r}{self.hint}"
            ) from None
        return np.array(codes, np.float64)


def of_booster(booster: Any) -> dict[int, CategoricalColumn]:
    """By position. XGBoost saves categories since 3.1; an older model takes only their codes."""
    if "c" not in (booster.feature_types or ()):
        return {}
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    listed = trees.get("gbtree", trees)["model"].get("cats", {}).get("enc", ())
    return {position: _coded(one) for position, one in enumerate(listed) if one["values"]}


def _coded(saved: dict[str, Any]) -> _XgboostColumn:
    values = saved["values"]
    if "offsets" not in saved:
        return _XgboostColumn({one: code for code, one in enumerate(values)}, values[0])
    text = bytes(one & 0xFF for one in values)
    # From pandas, the offsets count characters rather than bytes, and the text is cut short. From
    # Arrow they do not, and the file does not say which it was.
    spans = list(itertools.pairwise(saved["offsets"]))
    names = [text[start:end].decode() for start, end in spans if text[:end].isascii()]
    codes: dict[Any, int] = {code: code for code in range(len(spans))}
    codes |= {name: code for code, name in enumerate(names)}
    hint = "; XGBoost does not save names past one that is not ASCII intact, so send their codes"
    return _XgboostColumn(codes, names[0] if names else 0, hint if len(names) < len(spans) else "")
