"""Loads a model that XGBoost saved as JSON or UBJSON, and serves it through `common/tabular`."""

import json
from functools import partial
from typing import Any

import xgboost

from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common.builtin_backend import BuiltinBackend
from pyruntime.backends.common.tabular.estimator_runner import (
    EstimatorRunner,
    Method,
    TabularSettings,
    with_batching,
)
from pyruntime.backends.common.tabular.tables import FeatureSchema

_SUFFIXES = (".bst", ".json", ".ubj")


class XgboostBackend(BuiltinBackend):
    def complete_config(self, config: Config) -> Config:
        return with_batching(config)

    def load(self, config: Config) -> None:
        settings = TabularSettings(config, self._instance, _SUFFIXES)
        saved = bytearray(settings.path.read_bytes())  # so that its content tells its format
        try:
            if not saved:
                raise ValueError("the file is empty")
            booster = xgboost.Booster({"nthread": settings.threads}, model_file=saved)
        except ValueError as error:
            reason = str(error).partition("\nStack trace:")[0]
            raise LoadError(
                f"cannot load {settings.path}: {reason}; it must be JSON or UBJSON, "
                "as save_model writes to a name that ends in .json or .ubj"
            ) from None
        booster.set_param({"nthread": settings.threads})

        methods = {"predict": _raw_prediction(booster, settings.threads)}
        kind = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
        if kind is None and settings.answers_as == "mlserver":
            kind = "regressor"  # which, unlike a booster, stops at the best iteration
        if kind in ("classifier", "regressor"):
            wrapper = xgboost.XGBClassifier if kind == "classifier" else xgboost.XGBRegressor
            model = wrapper(n_jobs=settings.threads)
            model.load_model(saved)
            model.get_booster().set_param({"nthread": settings.threads})
            if settings.answers_as != "kserve":
                methods["predict"] = partial(model.predict, validate_features=False)
            if kind == "classifier":
                methods["predict_proba"] = partial(model.predict_proba, validate_features=False)
        features = FeatureSchema.of_booster(booster)
        self.execute = EstimatorRunner(config, settings, methods, features).execute


def _raw_prediction(booster: Any, threads: int) -> Method:
    """What the objective gives: for most classifiers, probabilities."""
    if json.loads(booster.save_config())["learner"]["gradient_booster"]["name"] == "gblinear":
        return lambda table: booster.predict(
            xgboost.DMatrix(table, nthread=threads), validate_features=False
        )
    return partial(booster.inplace_predict, validate_features=False)
