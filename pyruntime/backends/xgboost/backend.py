"""Loads a model that XGBoost saved as JSON or UBJSON, and serves it through `common/tabular`."""

import json
from functools import partial
from typing import Any

import xgboost

from pyruntime.backends.base import Config
from pyruntime.backends.common.builtin_backend import BuiltinBackend
from pyruntime.backends.common.tabular.estimator_runner import (
    EstimatorRunner,
    TabularSettings,
    with_batching,
)
from pyruntime.backends.common.tabular.shortcuts import Method, with_shortcut
from pyruntime.backends.common.tabular.tables import FeatureSchema
from pyruntime.backends.xgboost.booster import (
    estimator_shortcuts,
    is_linear,
    load_booster,
    on_threads,
    predictor,
    read_model,
)

_SUFFIXES = (".bst", ".json", ".ubj")


class XgboostBackend(BuiltinBackend):
    def complete_config(self, config: Config) -> Config:
        return with_batching(config)

    def load(self, config: Config) -> None:
        settings = TabularSettings(config, self._instance, _SUFFIXES)
        saved = read_model(settings.path)
        booster = load_booster(settings.path, saved, settings.threads)
        kind = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
        if kind is None and settings.answers_as == "mlserver":
            kind = "regressor"  # which, unlike a booster, stops at the best iteration
        methods = {}
        if kind in ("classifier", "regressor"):
            wrapper = xgboost.XGBClassifier if kind == "classifier" else xgboost.XGBRegressor
            model = wrapper(n_jobs=settings.threads)
            model.load_model(saved)
            booster = model.get_booster()
            booster.set_param({"nthread": settings.threads})
            methods = _estimator_methods(model)
        if not methods or settings.answers_as == "kserve":
            methods["predict"] = _raw_prediction(booster, settings.threads)
        features = FeatureSchema.of_booster(booster)
        self.execute = EstimatorRunner(config, settings, methods, features).execute
        self.is_thread_safe = not is_linear(booster)


def _estimator_methods(model: Any) -> dict[str, Method]:
    methods: dict[str, Method] = {
        name: partial(getattr(model, name), validate_features=False)
        for name in ("predict", "predict_proba")
        if hasattr(model, name)
    }
    for name, shortcut in estimator_shortcuts(model).items():
        methods[name] = with_shortcut(methods[name], shortcut, model.n_features_in_)
    return methods


def _raw_prediction(booster: Any, threads: int) -> Method:
    """What the objective gives: for most classifiers, probabilities."""
    if is_linear(booster):
        return lambda table: booster.predict(
            xgboost.DMatrix(table, nthread=threads), validate_features=False
        )
    public = partial(booster.inplace_predict, validate_features=False)
    return with_shortcut(public, predictor(on_threads(booster, 1)), booster.num_features())
