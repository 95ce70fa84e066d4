"""Decides whether a scikit-learn model is safe to batch by default, by inspecting its parts.

It is safe if no part can let one row change another row's result. Code that is not from a known
library, such as a user's own transformer, is assumed to be unsafe.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

# Libraries whose estimators promise that a subset of the rows gets that subset of the answers.
_LIBRARIES = ("sklearn", "xgboost", "lightgbm", "catboost")
# These break that promise: they solve for all rows at once, or draw random numbers in row order.
_EXCEPTIONS = ("NMF", "MiniBatchNMF", "IterativeImputer", "PatchExtractor")
_RANDOM_STRATEGIES = ("stratified", "uniform")  # of DummyClassifier

METHODS = ("predict", "predict_proba", "transform", "decision_function")


def find_row_mixing_part(model: Any) -> str | None:
    """The name of a part that may let one row change another's answer, if there is one."""
    seen: dict[int, Any] = {}  # keeps each part alive, so that its id is not reused
    waiting = [model]
    while waiting:
        part = waiting.pop()
        if id(part) not in seen:
            seen[id(part)] = part
            if _may_mix_rows(part):
                return _name(part)
            waiting += _parts_of(part)
    return None


def _may_mix_rows(part: Any) -> bool:
    if isinstance(part, np.ufunc):
        return part.signature is not None  # without one, it works on each element
    if isinstance(part, type) or not (callable(part) or _is_estimator(part)):
        return False
    if _library(part) not in _LIBRARIES:
        return True
    kind = type(part).__name__
    return kind in _EXCEPTIONS or (
        kind == "DummyClassifier" and part.strategy in _RANDOM_STRATEGIES
    )


def _parts_of(part: Any) -> Iterable[Any]:
    if isinstance(part, dict):
        return part.values()
    if isinstance(part, list | tuple):
        return part
    if isinstance(part, np.ndarray) and part.dtype.hasobject:
        return part.flat
    # A text vectorizer gives its functions one document at a time.
    if _is_estimator(part) and type(part).__module__ != "sklearn.feature_extraction.text":
        return [one for name, one in getattr(part, "__dict__", {}).items() if name != "score_func"]
    return ()


def _is_estimator(part: Any) -> bool:
    return any(hasattr(type(part), name) for name in METHODS)


def _library(part: Any) -> str:
    """The package of the part's type. For any function, that is `builtins`."""
    return type(part).__module__.partition(".")[0]


def _name(part: Any) -> str:
    return str(getattr(part, "__qualname__", type(part).__qualname__))
