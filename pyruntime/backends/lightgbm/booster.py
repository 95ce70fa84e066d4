"""Reads a LightGBM model, and predicts through LightGBM's C API, which costs less to call."""

import ctypes
import re
import weakref
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
from numpy.typing import NDArray

from pyruntime.backends.base import LoadError
from pyruntime.backends.common.tabular.shortcuts import Shortcut, both_classes, row_major

_LIBRARY = lightgbm.basic._LIB
_ONE_THREAD = b"num_threads=1"
_FLOAT64, _ROW_MAJOR = 1, 1  # as c_api.h numbers them


def load_booster(path: Path) -> Any:
    text = path.read_text(encoding="utf-8-sig", errors="replace").strip() + "\n"
    try:
        # LightGBM would take a file that is cut short for a model with fewer trees, or crash.
        if "\nend of trees" not in text:
            raise ValueError("it lacks the line 'end of trees'")
        # With the trees' sizes in bytes, it aborts the process if an editor has changed one.
        return lightgbm.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1))
    except (ValueError, lightgbm.basic.LightGBMError) as error:
        raise LoadError(
            f"cannot load {path}: {error}; it must be the whole UTF-8 text that LightGBM's "
            "save_model writes"
        ) from None


def _check(status: int) -> None:
    if status:
        raise lightgbm.basic.LightGBMError(_LIBRARY.LGBM_GetLastError().decode(errors="replace"))


def predictor(booster: Any, *, margins: bool = False) -> Shortcut:
    """As `Booster.predict` on one thread, for a table of the right width."""
    width, classes = booster.num_feature(), booster.num_model_per_iteration()
    row_shape = (classes,) if classes > 1 else ()
    what = int(margins), 0, booster.best_iteration  # the kind of result, and the range of rounds
    count = ctypes.byref(ctypes.c_int64())  # of the results, which is known
    predict_row = _LIBRARY.LGBM_BoosterPredictForMatSingleRowFast
    predict_rows = _LIBRARY.LGBM_BoosterPredictForMat
    for_one_row = ctypes.c_void_p()
    _check(
        _LIBRARY.LGBM_BoosterPredictForMatSingleRowFastInit(
            booster._handle, *what, _FLOAT64, width, _ONE_THREAD, ctypes.byref(for_one_row)
        )
    )

    def predict(table: NDArray[Any]) -> NDArray[Any]:
        if table.dtype.kind != "f":
            table = table.astype(np.float32)  # as LightGBM rounds integers
        table = row_major(table.astype(np.float64, copy=False))
        result = np.empty((len(table), *row_shape))
        source, target = ctypes.c_void_p(table.ctypes.data), ctypes.c_void_p(result.ctypes.data)
        if len(table) == 1:
            _check(predict_row(for_one_row, source, count, target))
        else:
            matrix = source, _FLOAT64, len(table), width, _ROW_MAJOR
            _check(predict_rows(booster._handle, *matrix, *what, _ONE_THREAD, count, target))
        return result

    weakref.finalize(predict, _LIBRARY.LGBM_FastConfigFree, for_one_row)
    return predict


def estimator_shortcuts(model: Any) -> dict[str, Shortcut]:
    """For the methods of an LGBMClassifier or an LGBMRegressor, by name."""
    # Parameters such as `pred_early_stop` change what a prediction is.
    if callable(model.objective_) or any(name.startswith("pred") for name in model.get_params()):
        return {}
    values = predictor(model.booster_)
    if not isinstance(model, lightgbm.LGBMClassifier):
        return {"predict": values}
    classes, is_binary = model.classes_, model.booster_.num_model_per_iteration() == 1

    def probabilities(table: NDArray[Any]) -> NDArray[Any]:
        return both_classes(values(table)) if is_binary else values(table)

    return {
        "predict": lambda table: classes.take(probabilities(table).argmax(axis=1)),
        "predict_proba": probabilities,
    }
