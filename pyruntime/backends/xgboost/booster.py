"""Reads an XGBoost model, and predicts through XGBoost's C API, which costs far less to call."""

import codecs
import ctypes
import json
import math
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import xgboost
from numpy.typing import NDArray

from pyruntime.backends.base import LoadError
from pyruntime.backends.common.tabular.shortcuts import Shortcut, both_classes, row_major, softmax

_LIBRARY = ctypes.CDLL(xgboost.build_info()["libxgboost"])
_LIBRARY.XGBGetLastError.restype = ctypes.c_char_p
_ARRAY_INTERFACE = b'{"data":[%d,true],"shape":[%d,%d],"typestr":"%b","version":3}'


def read_model(path: Path) -> bytearray:
    """XGBoost tells the format of bytes by how they start, and that of a file only by its name."""
    return bytearray(path.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip())


def load_booster(path: Path, saved: bytearray, threads: int) -> Any:
    try:
        if not saved:
            raise ValueError("the file is empty")
        if saved.startswith((b"tree\n", b"tree\r")):
            raise LoadError(f"{path} is a LightGBM model, and not one of XGBoost's")
        booster = xgboost.Booster({"nthread": threads}, model_file=saved)
    except ValueError as error:
        reason = str(error).partition("\nStack trace:")[0]
        raise LoadError(
            f"cannot load {path}: {reason}; it must be JSON or UBJSON, "
            "as save_model writes to a name that ends in .json or .ubj"
        ) from None
    booster.set_param({"nthread": threads})
    return booster


def learner_of(booster: Any) -> dict[str, Any]:
    """The booster's settings."""
    learner: dict[str, Any] = json.loads(booster.save_config())["learner"]
    return learner


def is_linear(booster: Any) -> bool:
    """Such a booster cannot predict from an array."""
    return bool(learner_of(booster)["gradient_booster"]["name"] == "gblinear")


def on_threads(booster: Any, threads: int) -> Any:
    """The booster if it has that many threads, or else a copy: a call cannot choose its own."""
    if int(learner_of(booster)["generic_param"]["nthread"]) != threads:
        booster = booster.copy()
        booster.set_param({"nthread": threads})
    return booster


def _check(status: int) -> None:
    if status:
        raise xgboost.core.XGBoostError(_LIBRARY.XGBGetLastError().decode(errors="replace"))


class _Proxy:
    """The matrix through which XGBoost reads an array. Without one, it makes one for each call."""

    def __init__(self) -> None:
        self.handle = ctypes.c_void_p()
        _check(_LIBRARY.XGProxyDMatrixCreate(ctypes.byref(self.handle)))
        weakref.finalize(self, _LIBRARY.XGDMatrixFree, self.handle)


class _CallState(threading.local):
    def __init__(self) -> None:
        self.proxy = _Proxy()
        self.results = ctypes.POINTER(ctypes.c_uint64)(), ctypes.c_uint64(), ctypes.c_void_p()
        self.arguments = self.proxy.handle, *map(ctypes.byref, self.results)


def predictor(
    booster: Any, *, margins: bool = False, rounds: int = 0, missing: float = math.nan
) -> Shortcut:
    """As `inplace_predict`, for a table of the right width. With no `rounds`, it uses them all."""
    options = {"type": int(margins), "training": False, "strict_shape": False, "cache_id": 0}
    options |= {"iteration_begin": 0, "iteration_end": rounds}
    encoded = json.dumps({**options, "missing": missing}).encode()
    predict_dense, state = _LIBRARY.XGBoosterPredictFromDense, _CallState()

    def predict(table: NDArray[Any]) -> NDArray[Any]:
        table = row_major(table)
        array = _ARRAY_INTERFACE % (table.ctypes.data, *table.shape, table.dtype.str.encode())
        _check(predict_dense(booster.handle, array, encoded, *state.arguments))
        shape, rank, values = state.results
        result = np.empty(shape[: rank.value], np.float32)
        ctypes.memmove(result.ctypes.data, values, result.nbytes)  # the next call reuses `values`
        return result

    return predict


def estimator_shortcuts(model: Any) -> dict[str, Shortcut]:
    """For the methods of an XGBClassifier or an XGBRegressor, by name."""
    if is_linear(model.get_booster()) or model.missing is None:
        return {}
    booster = on_threads(model.get_booster(), 1)
    rounds, missing = int(booster.attr("best_iteration") or -1) + 1, float(model.missing)
    values = predictor(booster, rounds=rounds, missing=missing)
    if not isinstance(model, xgboost.XGBClassifier):
        return {"predict": values}
    if model.objective == "multi:softmax":  # whose values are classes
        margins = predictor(booster, margins=True, rounds=rounds, missing=missing)
        return {
            "predict": lambda table: values(table).astype(np.int32),
            "predict_proba": lambda table: softmax(margins(table)),
        }
    if model.n_classes_ > 2:
        return {"predict": lambda table: values(table).argmax(axis=1), "predict_proba": values}
    if values(np.zeros((1, booster.num_features()))).ndim == 2:  # several labels, each yes or no
        return {"predict": lambda table: (values(table) > 0.5) * 1.0, "predict_proba": values}
    return {
        "predict": lambda table: (values(table) > 0.5).astype(np.int64),
        "predict_proba": lambda table: both_classes(values(table)),
    }
