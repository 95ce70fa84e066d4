"""A row of 30 measurements, through XGBoost and a logistic regression, to a blend of the two."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from real import cache
from real.pipelines.base import Array, Function, Pipeline, Step, Tensor, Tensors, python_step

_TREES = 200
_HELD_OUT = 128  # the rows that are the requests
_ROW = Tensor("ROW", "FP32", (30,))
_FEATURES = Tensor("features", "FP32", (30,))
_BOOSTED = Tensor("predict", "FP32", (1,))
_LINEAR = Tensor("predict_proba", "FP32", (2,))


def _data() -> tuple[Array, Array]:
    from sklearn.datasets import load_breast_cancer

    rows, classes = load_breast_cancer(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(rows))
    return rows[order].astype(np.float32), classes[order]


def _train(folder: Path) -> None:
    import joblib
    import xgboost
    from sklearn.linear_model import LogisticRegression

    rows, classes = (one[_HELD_OUT:] for one in _data())
    (features,) = _features(rows)
    settings = {"objective": "binary:logistic", "eta": 0.05, "nthread": 1}
    booster = xgboost.train(settings, xgboost.DMatrix(features, classes), _TREES)
    booster.save_model(folder / "model.json")
    joblib.dump(LogisticRegression(max_iter=1000).fit(features, classes), folder / "model.joblib")


def _requests() -> list[Tensors]:
    rows, _ = _data()
    return [{_ROW.name: row[np.newaxis]} for row in rows[:_HELD_OUT]]


def _features(rows: Array) -> list[Array]:
    return [np.log1p(rows)]


def _load_trees(files: Path, threads: int) -> Function:
    import xgboost

    booster = xgboost.Booster(model_file=files / "model.json")
    booster.set_param("nthread", 1)  # more only slow so few rows down
    return lambda features: [booster.inplace_predict(features)[:, np.newaxis]]


def _load_linear(files: Path, threads: int) -> Function:
    import joblib

    model = joblib.load(files / "model.joblib")
    return lambda features: [model.predict_proba(features).astype(np.float32, copy=False)]


def _blend(boosted: Array, linear: Array) -> list[Array]:
    return [0.7 * boosted + 0.3 * linear[:, 1:]]


def _files() -> Path:
    recipe = [f"{_TREES} trees", *cache.pinned(["scikit-learn", "xgboost-cpu"])]
    return cache.built("tabular", " ".join(recipe), _train)


TABULAR = Pipeline(
    "tabular",
    [
        python_step("features", [_ROW], [_FEATURES], _features, 64),
        Step("trees", [_FEATURES], [_BOOSTED], _load_trees, 64, "xgboost", "model.json"),
        Step("linear", [_FEATURES], [_LINEAR], _load_linear, 64, "sklearn", "model.joblib"),
        python_step("blend", [_BOOSTED, _LINEAR], [Tensor("SCORE", "FP32", (1,))], _blend, 64),
    ],
    _files,
    _requests,
    in_flight=16,
    batch=16,
    p99_target_s=0.02,
)
