"""What scikit-learn's common estimators compute, without their checks.

Only the very classes that are listed here get a shortcut, since a subclass may do anything.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import joblib
import numpy as np
from numpy.typing import NDArray

from pyruntime.backends.common.tabular.shortcuts import (
    Method,
    Shortcut,
    both_classes,
    softmax,
    with_shortcut,
)

_Array = NDArray[Any]
_Shortcuts = dict[str, Shortcut]  # by the name of the method

_SEARCHES = ("GridSearchCV", "RandomizedSearchCV")
_TREES = "DecisionTreeClassifier DecisionTreeRegressor ExtraTreeClassifier ExtraTreeRegressor"


def fastest_method(model: Any, name: str) -> Method:
    """Gives what the model's method of that name does."""
    public: Method = getattr(model, name)
    if name in getattr(model, "__dict__", ()):  # replaced on this one object
        return public
    if _class_of(model) in _SEARCHES:
        return fastest_method(model.best_estimator_, name)
    if steps := _steps_of(model):
        methods = [fastest_method(step, "transform") for step in steps[:-1]]
        return _chained([*methods, fastest_method(steps[-1], name)])
    if shortcut := _shortcuts_of(model).get(name):
        # Threads would add up a forest's trees in any order.
        with joblib.parallel_backend("sequential"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the trial's rows
            return with_shortcut(public, shortcut, model.n_features_in_)
    return public


def first_estimator(model: Any) -> Any:
    """The part of a search or a pipeline that gets the table as it was sent."""
    if _class_of(model) in _SEARCHES:
        return first_estimator(model.best_estimator_)
    if steps := _steps_of(model):
        return first_estimator(steps[0])
    return model


def reads_by_position(model: Any) -> bool:
    """Whether the model is known to make an array of a numeric DataFrame, first of all."""
    first = first_estimator(model)
    return bool(_shortcuts_of(first)) and not getattr(first, "_sklearn_output_config", None)


def _class_of(model: Any) -> str:
    """Empty unless it is a library's own. Names spare importing every class that is listed."""
    kind = type(model)
    is_known = kind.__module__.partition(".")[0] in ("sklearn", "xgboost", "lightgbm")
    return kind.__qualname__ if is_known else ""


def _steps_of(model: Any) -> list[Any]:
    if _class_of(model) != "Pipeline":
        return []
    return [step for _, step in model.steps if step not in (None, "passthrough")]


def _chained(methods: list[Method]) -> Method:
    def run(table: Any) -> Any:
        for method in methods:
            table = method(table)
        return table

    return run


def _shortcuts_of(model: Any) -> _Shortcuts:
    make = _MAKERS.get(_class_of(model))
    return make(model) if make and hasattr(model, "n_features_in_") else {}


def _linear_regressor(model: Any) -> _Shortcuts:
    weights, intercept = model.coef_.T, model.intercept_
    if type(weights) is not np.ndarray:  # sparse
        return {}
    return {"predict": lambda table: table @ weights + intercept}


def _linear_classifier(model: Any) -> _Shortcuts:
    weights, intercept, classes = model.coef_.T, model.intercept_, model.classes_
    if type(weights) is not np.ndarray:  # sparse
        return {}
    if weights.shape[1:] not in ((), (1,)):
        return {
            "decision_function": lambda table: table @ weights + intercept,
            "predict": lambda table: classes.take((table @ weights + intercept).argmax(axis=1)),
        }

    def scores(table: _Array) -> Any:
        return (table @ weights + intercept).ravel()

    return {"decision_function": scores, "predict": lambda table: classes.take(scores(table) > 0)}


def _logistic_regression(model: Any) -> _Shortcuts:
    from scipy.special import expit

    found = _linear_classifier(model)
    # Older versions choose how to compute probabilities by `multi_class` and the solver.
    if not found or getattr(model, "multi_class", "auto") not in ("auto", "deprecated"):
        return found
    scores = found["decision_function"]
    if len(model.classes_) == 2:
        found["predict_proba"] = lambda table: both_classes(expit(scores(table)))
    elif model.solver != "liblinear":
        found["predict_proba"] = lambda table: softmax(scores(table))
    return found


def _float_copy(table: _Array) -> _Array:
    return table.astype(table.dtype if table.dtype.kind == "f" else np.float64)


def _scaler(*operations: tuple[np.ufunc, Any], casts: bool = False) -> _Shortcuts:
    """Applies each operation that has an operand. With `casts`, it is in the table's type."""
    applied = [(operation, operand) for operation, operand in operations if operand is not None]

    def transform(table: _Array) -> _Array:
        table = _float_copy(table)
        for operation, operand in applied:
            operation(table, operand.astype(table.dtype, copy=False) if casts else operand, table)
        return table

    return {"transform": transform}


def _standard_scaler(model: Any) -> _Shortcuts:
    mean = model.mean_ if model.with_mean else None
    scale = model.scale_ if model.with_std else None
    return _scaler((np.subtract, mean), (np.divide, scale), casts=True)


def _robust_scaler(model: Any) -> _Shortcuts:
    center = model.center_ if model.with_centering else None
    scale = model.scale_ if model.with_scaling else None
    return _scaler((np.subtract, center), (np.divide, scale))


def _min_max_scaler(model: Any) -> _Shortcuts:
    found = _scaler((np.multiply, model.scale_), (np.add, model.min_))
    return _clipped(found, *model.feature_range) if model.clip else found


def _max_abs_scaler(model: Any) -> _Shortcuts:
    found = _scaler((np.divide, model.scale_))
    return _clipped(found, -1, 1) if getattr(model, "clip", False) else found


def _clipped(scaler: _Shortcuts, low: float, high: float) -> _Shortcuts:
    scale, low, high = scaler["transform"], float(low), float(high)
    return {"transform": lambda table: scale(table).clip(low, high)}


def _imputer(model: Any) -> _Shortcuts:
    missing, statistics = model.missing_values, model.statistics_
    is_plain = isinstance(missing, float) and math.isnan(missing) and not model.add_indicator
    if not is_plain or statistics.dtype.kind != "f" or np.isnan(statistics).any():
        return {}
    fills = statistics.astype(getattr(model, "_fill_dtype", statistics.dtype))

    def transform(table: _Array) -> _Array:
        table = _float_copy(table)
        np.copyto(table, fills, where=np.isnan(table))
        return table

    return {"transform": transform}


def _trees(model: Any) -> _Shortcuts:
    """A forest, or one tree."""
    members = getattr(model, "estimators_", [model])
    if model.n_outputs_ != 1 or any(_class_of(one) not in _TREES.split() for one in members):
        return {}
    first, *others = [one.tree_.predict for one in members]

    def mean(table: _Array) -> Any:
        table = table.astype(np.float32, copy=False)
        total = first(table)
        for predict in others:
            total += predict(table)
        return total / len(members)

    if not hasattr(model, "classes_"):
        return {"predict": lambda table: mean(table)[:, 0]}
    classes = model.classes_
    return {
        "predict_proba": mean,
        "predict": lambda table: classes.take(mean(table).argmax(axis=1)),
    }


def _xgboost(model: Any) -> _Shortcuts:
    from pyruntime.backends.xgboost.booster import estimator_shortcuts

    return estimator_shortcuts(model)


def _lightgbm(model: Any) -> _Shortcuts:
    from pyruntime.backends.lightgbm.booster import estimator_shortcuts

    return estimator_shortcuts(model)


_MAKERS: dict[str, Callable[[Any], _Shortcuts]] = {
    name: make
    for names, make in {
        "LinearRegression Ridge RidgeCV Lasso LassoCV ElasticNet ElasticNetCV": _linear_regressor,
        "BayesianRidge HuberRegressor SGDRegressor LinearSVR": _linear_regressor,
        "LinearSVC SGDClassifier Perceptron RidgeClassifier": _linear_classifier,
        "LogisticRegression LogisticRegressionCV": _logistic_regression,
        "StandardScaler": _standard_scaler,
        "RobustScaler": _robust_scaler,
        "MinMaxScaler": _min_max_scaler,
        "MaxAbsScaler": _max_abs_scaler,
        "SimpleImputer": _imputer,
        _TREES: _trees,
        "RandomForestClassifier RandomForestRegressor": _trees,
        "ExtraTreesClassifier ExtraTreesRegressor": _trees,
        "XGBClassifier XGBRegressor XGBRFClassifier XGBRFRegressor": _xgboost,
        "LGBMClassifier LGBMRegressor": _lightgbm,
    }.items()
    for name in names.split()
}
