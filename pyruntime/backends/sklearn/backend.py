"""Loads a pickled scikit-learn model, and serves its methods through `common/tabular`."""

from __future__ import annotations

import sys
import warnings
from typing import Any

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.builtin_backend import BuiltinBackend, require_extra
from pyruntime.backends.common.tabular import categories
from pyruntime.backends.common.tabular.estimator_runner import EstimatorRunner
from pyruntime.backends.common.tabular.settings import TabularSettings, with_batching
from pyruntime.backends.common.tabular.tables import FeatureSchema
from pyruntime.backends.sklearn.inspection import METHODS, find_row_mixing_part
from pyruntime.backends.xgboost.backend import add_category_codes, features_of

_SUFFIXES = (".joblib", ".pkl", ".pickle")


class SklearnBackend(BuiltinBackend):
    # A transformer with `copy=False` writes, and some compiled code refuses read-only arrays.
    writes_inputs = True

    def __init__(self, instance: Instance) -> None:
        require_extra("scikit-learn models", "sklearn", "sklearn")
        super().__init__(instance)
        self._model: Any = None

    def complete_config(self, config: Config) -> Config:
        settings = TabularSettings(config, self._instance, _SUFFIXES)
        return with_batching(config, lambda: find_row_mixing_part(self._open(settings)))

    def load(self, config: Config) -> None:
        import threadpoolctl

        settings = TabularSettings(config, self._instance, _SUFFIXES)
        model = self._open(settings)
        methods = {name: getattr(model, name) for name in METHODS if hasattr(model, name)}
        if not methods:
            raise LoadError(
                f"{settings.path} holds a {type(model).__name__}, which has none of the methods "
                f"{', '.join(METHODS)}"
            )
        threadpoolctl.threadpool_limits(settings.threads)
        # A bare array is meant to be read by position.
        warnings.filterwarnings("ignore", "X (does not have valid|has) feature names")
        features = _estimator_features(model)
        if "xgboost" in sys.modules:  # it is imported only if the pickle holds an XGBoost model
            add_category_codes(model)
        self._runner = EstimatorRunner(config, settings, methods, features)

    def _open(self, settings: TabularSettings) -> Any:
        import joblib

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


def _estimator_features(model: Any) -> FeatureSchema:
    if type(model).__module__ == "xgboost.sklearn":
        return features_of(model.get_booster())
    names = [str(name) for name in getattr(model, "feature_names_in_", ())]
    # Making a DataFrame takes longer than a small model does, and one of scikit-learn's own
    # estimators needs none unless it holds others, as a pipeline does.
    is_simple = type(model).__module__.startswith("sklearn.") and not any(
        "__" in parameter or parameter == "transformers" for parameter in model.get_params()
    )
    count = getattr(model, "n_features_in_", None)
    encoded = categories.of_estimator(model, range(count)) if count else {}
    return FeatureSchema(count, names, encoded, selects_by_name=bool(names) and not is_simple)
