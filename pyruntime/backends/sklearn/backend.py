"""Loads a pickled scikit-learn model, and serves its methods through `common/tabular`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import joblib
import numpy as np
import threadpoolctl

from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common.builtin_backend import BuiltinBackend
from pyruntime.backends.common.tabular import categories
from pyruntime.backends.common.tabular.estimator_runner import (
    EstimatorRunner,
    TabularSettings,
    with_batching,
)
from pyruntime.backends.common.tabular.tables import FeatureSchema, Table
from pyruntime.backends.sklearn.shortcuts import fastest_method, first_estimator, reads_by_position

_SUFFIXES = (".joblib", ".pkl", ".pickle")

# Libraries whose estimators promise that a subset of the rows gets that subset of the answers.
_LIBRARIES = ("sklearn", "xgboost", "lightgbm", "catboost")
# These break that promise: they solve for all rows at once, or draw random numbers in row order.
_EXCEPTIONS = ("NMF", "MiniBatchNMF", "IterativeImputer", "PatchExtractor")
_RANDOM_STRATEGIES = ("stratified", "uniform")  # of DummyClassifier

_METHODS = ("predict", "predict_proba", "transform", "decision_function")


class SklearnBackend(BuiltinBackend):
    # A transformer with `copy=False` writes, and some compiled code refuses read-only arrays.
    writes_inputs = True
    _model: Any = None

    def complete_config(self, config: Config) -> Config:
        settings = TabularSettings(config, self._instance, _SUFFIXES)
        return with_batching(config, lambda: find_row_mixing_part(self._open(settings)))

    def load(self, config: Config) -> None:
        settings = TabularSettings(config, self._instance, _SUFFIXES)
        model = self._open(settings)
        names = [name for name in _METHODS if hasattr(model, name)]
        if not names:
            raise LoadError(
                f"{settings.path} holds a {type(model).__name__}, which has none of the methods "
                f"{', '.join(_METHODS)}"
            )
        threadpoolctl.threadpool_limits(settings.threads)
        _limit_boosters_threads(model, settings.threads)
        # A bare array is meant to be read by position.
        warnings.filterwarnings("ignore", "X (does not have valid|has) feature names")
        features = _estimator_features(model)
        if "xgboost" in sys.modules:  # it is imported only if the pickle holds an XGBoost model
            _add_category_codes(model)
        methods = {name: fastest_method(model, name) for name in names}
        self.execute = EstimatorRunner(config, settings, methods, features).execute

    def _open(self, settings: TabularSettings) -> Any:
        if self._model is None:
            sys.path.append(str(self._instance.version_folder))  # for classes that a pickle names
            try:
                self._model = joblib.load(settings.path)
            except Exception as error:
                raise LoadError(
                    f"cannot load {settings.path}: {type(error).__name__}: {error}; it must be "
                    "saved by joblib or pickle, with the version of scikit-learn that is installed "
                    "here"
                ) from None
        return self._model


def _limit_boosters_threads(model: Any, threads: int) -> None:
    """XGBoost and LightGBM would wake as many as they were fitted with, even for one row."""
    if sys.modules.keys().isdisjoint(("xgboost", "lightgbm")):
        return
    for part in _all_parts(model):
        if type(part).__module__ == "lightgbm.sklearn":
            part.set_params(num_threads=threads)  # which overrides n_jobs
        elif type(part).__module__ == "xgboost.sklearn" and part.__sklearn_is_fitted__():
            part.n_jobs = threads
            part.get_booster().set_param({"nthread": threads})


def _estimator_features(model: Any) -> FeatureSchema:
    if type(first := first_estimator(model)).__module__ == "lightgbm.sklearn":
        from pyruntime.backends.lightgbm.features import LightgbmFeatures

        return LightgbmFeatures.of(first.booster_)
    if type(model).__module__ == "xgboost.sklearn":
        return FeatureSchema.of_booster(model.get_booster())
    names = [str(name) for name in getattr(model, "feature_names_in_", ())]
    # Making a DataFrame takes longer than a small model does, and one of scikit-learn's own
    # estimators needs none unless it holds others, as a pipeline does.
    is_simple = type(model).__module__.startswith("sklearn.") and not any(
        "__" in parameter or parameter == "transformers" for parameter in model.get_params()
    )
    count = getattr(model, "n_features_in_", None)
    encoded = categories.of_estimator(model, range(count)) if count else {}
    by_position = not encoded and reads_by_position(model)
    by_name = bool(names) and not is_simple and not by_position
    return FeatureSchema(
        count, names, encoded, selects_by_name=by_name, reads_by_position=by_position
    )


def _add_category_codes(model: Any) -> None:
    """Adds a step that encodes categories before an XGBoost estimator in a pipeline or search."""
    from sklearn.pipeline import Pipeline, make_pipeline  # slow, and most models need neither
    from sklearn.preprocessing import FunctionTransformer

    def coded(inner: Any) -> Any:
        if type(inner).__module__ != "xgboost.sklearn":
            _add_category_codes(inner)
            return inner
        features = FeatureSchema.of_booster(inner.get_booster())
        if not features.categories:
            return inner
        return make_pipeline(FunctionTransformer(_coded, kw_args={"features": features}), inner)

    if isinstance(model, Pipeline):
        name, last = model.steps[-1]
        model.steps = [*model.steps[:-1], (name, coded(last))]
    elif "best_estimator_" in getattr(model, "__dict__", ()):
        model.best_estimator_ = coded(model.best_estimator_)


def _coded(table: Any, features: FeatureSchema) -> Any:
    if not hasattr(table, "iloc"):
        return features.arrange(Table({"": np.asarray(table)}, has_columns=False))
    if sum(one.name == "category" for one in table.dtypes) >= len(features.categories):
        return table  # an earlier step made categories, which XGBoost matches by itself
    columns = {str(name): column.to_numpy() for name, column in table.items()}
    return features.arrange(Table(columns, has_columns=True))


def find_row_mixing_part(model: Any) -> str | None:
    """The name of a part that may let one row change another's answer, if there is one.

    A model with one is not batched by default. Code that is not from a known library, such as a
    user's own transformer, is assumed to be unsafe.
    """
    for part in _all_parts(model):
        if _may_mix_rows(part):
            return str(getattr(part, "__qualname__", type(part).__qualname__))
    return None


def _all_parts(model: Any) -> Iterator[Any]:
    seen: dict[int, Any] = {}  # keeps each part alive, so that its id is not reused
    waiting = [model]
    while waiting:
        part = waiting.pop()
        if id(part) not in seen:
            seen[id(part)] = part
            yield part
            waiting += _parts_of(part)


def _may_mix_rows(part: Any) -> bool:
    if isinstance(part, np.ufunc):
        return part.signature is not None  # without one, it works on each element
    if isinstance(part, type) or not (callable(part) or _is_estimator(part)):
        return False
    if type(part).__module__.partition(".")[0] not in _LIBRARIES:  # a function's is `builtins`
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
    return any(hasattr(type(part), name) for name in _METHODS)
