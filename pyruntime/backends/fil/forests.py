"""A forest in each of the formats that `fil` takes, on the library that runs that format fastest.

XGBoost and LightGBM run their own files. Treelite runs its checkpoints, and the binary files that
XGBoost no longer reads. Every tree counts, as in Triton, even past a best iteration.
"""

import codecs
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime._worker import core_share
from pyruntime.backends.base import LoadError
from pyruntime.backends.common.builtin_backend import require_extra
from pyruntime.backends.common.tabular.shortcuts import MAX_SMALL_ROWS, Shortcut, softmax
from pyruntime.common.cgroups import usable_cores

_Predict = Callable[[NDArray[np.float32]], NDArray[Any]]

# A binary file may start with any byte, so a brace alone is not enough.
_JSON_OR_UBJSON = re.compile(rb'\s*\{(L|\s*")')


@dataclass(frozen=True)
class Forest:
    features: int
    targets: int
    classes: int  # 1 for a regressor, and for a binary classifier that gives one probability
    scores: _Predict  # `classes` numbers for each row
    shapley_values: _Predict | None = None  # for each row and class, each feature's and the bias


def load_forest(path: Path, model_type: str, wants_probabilities: bool, threads: int) -> Forest:
    """With `wants_probabilities`, Triton takes the softmax of several classes' margins."""
    if model_type == "lightgbm":
        require_extra("LightGBM models", "fil", "lightgbm")
        return _lightgbm(path, wants_probabilities, threads)
    if model_type == "treelite_checkpoint" or (model_type == "xgboost" and _is_binary(path)):
        require_extra("Treelite's checkpoints and XGBoost's binary files", "fil", "treelite")
        return _treelite(path, model_type, wants_probabilities, threads)
    require_extra("XGBoost models", "fil", "xgboost", "sklearn")
    return _xgboost(path, threads)


def _is_binary(path: Path) -> bool:
    """Since 2.1, XGBoost writes UBJSON to a name such as xgboost.model."""
    with path.open("rb") as file:
        return not _JSON_OR_UBJSON.match(file.read(4096).removeprefix(codecs.BOM_UTF8))


def _by_size(small: Shortcut, large: _Predict) -> _Predict:
    """`small` uses one thread, so it also gets a large table while the other cores are busy."""
    cores = usable_cores()

    def predict(table: NDArray[np.float32]) -> NDArray[Any]:
        has_one_thread = len(table) <= MAX_SMALL_ROWS or core_share(cores)[0] == 1
        return small(table) if has_one_thread else large(table)

    return predict


def _softmax_of(margins: _Predict) -> _Predict:
    return lambda table: softmax(margins(table).reshape(len(table), -1))


def _xgboost(path: Path, threads: int) -> Forest:
    import xgboost

    from pyruntime.backends.xgboost import booster as native

    booster = native.load_booster(path, native.read_model(path), threads=1)
    if native.is_linear(booster):
        raise LoadError(
            f"{path} is a linear model, not a forest; serve it with the xgboost backend"
        )
    sizes = native.learner_of(booster)["learner_model_param"]
    classes = max(1, int(sizes["num_class"]))
    margins = classes > 1  # the values of multi:softmax are classes
    threaded = functools.cache(lambda: native.on_threads(booster, threads))
    kind = "margin" if margins else "value"
    scores = _by_size(
        native.predictor(booster, margins=margins),
        lambda table: threaded().inplace_predict(table, predict_type=kind, validate_features=False),
    )

    def shapley_values(table: NDArray[np.float32]) -> Any:
        largest = np.finfo(np.float32).max  # a DMatrix refuses infinity
        matrix = xgboost.DMatrix(table.clip(-largest, largest), nthread=1)
        runner = booster if len(table) <= MAX_SMALL_ROWS else threaded()
        return runner.predict(matrix, pred_contribs=True, validate_features=False)

    scores = _softmax_of(scores) if margins else scores
    return Forest(booster.num_features(), int(sizes["num_target"]), classes, scores, shapley_values)


def _lightgbm(path: Path, wants_probabilities: bool, threads: int) -> Forest:
    from pyruntime.backends.lightgbm.booster import load_booster, predictor

    booster = load_booster(path)
    classes = booster.num_model_per_iteration()
    margins = wants_probabilities and classes > 1 and _is_one_against_all(booster)
    scores = _by_size(
        predictor(booster, margins=margins),
        functools.partial(booster.predict, raw_score=margins, num_threads=threads),
    )
    shapley = functools.partial(booster.predict, pred_contrib=True)
    return Forest(
        booster.num_feature(),
        1,
        classes,
        _softmax_of(scores) if margins else scores,
        _by_size(
            functools.partial(shapley, num_threads=1),
            functools.partial(shapley, num_threads=threads),
        ),
    )


def _is_one_against_all(booster: Any) -> bool:
    return "\nobjective=multiclassova" in booster.model_to_string(num_iteration=1)


def _treelite(path: Path, model_type: str, wants_probabilities: bool, threads: int) -> Forest:
    import treelite

    try:
        if model_type == "xgboost":
            model = treelite.frontend.load_xgboost_model_legacy_binary(path)
        else:
            model = treelite.Model.deserialize(path)
    except (treelite.TreeliteError, UnicodeDecodeError) as error:
        reason = str(error).partition("\nStack trace:")[0].strip()
        raise LoadError(
            f"cannot load {path} as the model_type {model_type}: {reason}; check that parameter, "
            "and that a checkpoint is from Treelite 3.9 or later"
        ) from None
    header = model.get_header_accessor()
    classes = header.get_field("num_class")  # of each target
    if wants_probabilities and classes[0] > 1:
        has_votes = header.get_field("leaf_vector_shape")[1] > 1
        header.set_field("postprocessor", "identity_multiclass" if has_votes else "softmax")
    predict = functools.partial(treelite.gtil.predict, model)
    scores = _by_size(
        functools.partial(predict, nthread=1), functools.partial(predict, nthread=threads)
    )
    return Forest(model.num_feature, len(classes), int(classes[0]), scores)
