"""Loads a model that XGBoost saved as JSON or UBJSON, and serves it through `common/tabular`."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.builtin_backend import BuiltinBackend, require_extra
from pyruntime.backends.common.tabular import categories
from pyruntime.backends.common.tabular.estimator_runner import EstimatorRunner, Method
from pyruntime.backends.common.tabular.settings import OutputStyle, TabularSettings, with_batching
from pyruntime.backends.common.tabular.tables import FeatureSchema, Table

_SUFFIXES = (".bst", ".json", ".ubj")


class XgboostBackend(BuiltinBackend):
    def __init__(self, instance: Instance) -> None:
        require_extra("XGBoost models", "xgboost", "xgboost", "sklearn")
        super().__init__(instance)

    def complete_config(self, config: Config) -> Config:
        return with_batching(config)

    def load(self, config: Config) -> None:
        import xgboost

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
        if kind is None and settings.style is OutputStyle.MLSERVER:
            kind = "regressor"  # which, unlike a booster, stops at the best iteration
        if kind in ("classifier", "regressor"):
            wrapper = xgboost.XGBClassifier if kind == "classifier" else xgboost.XGBRegressor
            model = wrapper(n_jobs=settings.threads)
            model.load_model(saved)
            model.get_booster().set_param({"nthread": settings.threads})
            if settings.style is not OutputStyle.KSERVE:
                methods["predict"] = lambda table: model.predict(table, validate_features=False)
            if kind == "classifier":
                methods["predict_proba"] = lambda table: model.predict_proba(
                    table, validate_features=False
                )
        self._runner = EstimatorRunner(config, settings, methods, features_of(booster))


def _raw_prediction(booster: Any, threads: int) -> Method:
    """What the objective gives: for most classifiers, probabilities."""
    import xgboost

    if json.loads(booster.save_config())["learner"]["gradient_booster"]["name"] == "gblinear":
        return lambda table: booster.predict(
            xgboost.DMatrix(table, nthread=threads), validate_features=False
        )
    return lambda table: booster.inplace_predict(table, validate_features=False)


def features_of(booster: Any) -> FeatureSchema:
    names = list(booster.feature_names or ())
    return FeatureSchema(
        booster.num_features(), names, categories.of_booster(booster), takes_numbers=True
    )


def add_category_codes(model: Any) -> None:
    """Adds a step that encodes categories before an XGBoost estimator in a pipeline or search."""
    from sklearn.pipeline import Pipeline, make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    def coded(inner: Any) -> Any:
        if type(inner).__module__ != "xgboost.sklearn":
            add_category_codes(inner)
            return inner
        features = features_of(inner.get_booster())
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
