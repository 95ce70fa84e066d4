"""The shortcuts past the libraries' checks give the public methods' answers, and their errors."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import numpy as np
import pandas as pd
import psutil
import pytest
import xgboost
from estimator_models import save
from harness import serve
from sklearn import ensemble, linear_model, preprocessing, svm, tree
from sklearn.base import clone, is_classifier
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from pyruntime.backends.common.tabular.shortcuts import MAX_SMALL_ROWS, with_shortcut
from pyruntime.backends.sklearn.shortcuts import fastest_method

pytestmark = pytest.mark.filterwarnings("ignore")

WIDTH = 5
X = np.random.default_rng(1).normal(size=(150, WIDTH)) * [1, 2, 3, 4, 5] + 1
VALUES = X @ [3, -2, 1, 0, 0.5]
TWO, THREE = (VALUES > 2) * 1, np.digitize(VALUES, [0, 5])
LABELS = np.array(["low", "middle", "high"], object)
PAIRS = np.column_stack([TWO, X[:, 0] > 1])
METHODS = ("predict", "predict_proba", "decision_function", "transform")
FEW = {"n_estimators": 6, "n_jobs": 1}

CLASSIFIERS = [
    linear_model.LogisticRegression(),
    linear_model.LogisticRegression(fit_intercept=False),
    linear_model.LogisticRegressionCV(Cs=2, cv=2),
    linear_model.SGDClassifier(),
    linear_model.Perceptron(),
    linear_model.RidgeClassifier(),
    svm.LinearSVC(),
    tree.DecisionTreeClassifier(max_depth=3),
    tree.ExtraTreeClassifier(),
    ensemble.RandomForestClassifier(**FEW, min_samples_leaf=5),
    ensemble.ExtraTreesClassifier(**FEW),
    lightgbm.LGBMClassifier(**FEW, verbose=-1),
    make_pipeline(SimpleImputer(), preprocessing.StandardScaler(), "passthrough", svm.LinearSVC()),
    GridSearchCV(linear_model.LogisticRegression(), {"C": [0.1, 1]}, cv=2),
]
REGRESSORS = [
    *(
        getattr(linear_model, name)()
        for name in [
            "LinearRegression",
            "Ridge",
            "RidgeCV",
            "Lasso",
            "LassoCV",
            "ElasticNet",
            "ElasticNetCV",
            "BayesianRidge",
            "HuberRegressor",
            "SGDRegressor",
        ]
    ),
    svm.LinearSVR(),
    tree.DecisionTreeRegressor(),
    tree.ExtraTreeRegressor(),
    ensemble.RandomForestRegressor(**FEW),
    ensemble.ExtraTreesRegressor(**FEW),
    lightgbm.LGBMRegressor(**FEW, verbose=-1),
    xgboost.XGBRegressor(**FEW),
    xgboost.XGBRegressor(**FEW, missing=0),
    xgboost.XGBRegressor(**FEW, booster="dart"),
    xgboost.XGBRFRegressor(**FEW),
]
TRANSFORMERS = [
    preprocessing.StandardScaler(),
    preprocessing.StandardScaler(with_mean=False, copy=False),
    preprocessing.StandardScaler(with_std=False),
    preprocessing.MinMaxScaler(),
    preprocessing.MinMaxScaler((-0.1, 2), clip=True),
    preprocessing.MaxAbsScaler(),
    preprocessing.RobustScaler(),
    preprocessing.RobustScaler(with_centering=False),
    SimpleImputer(strategy="median"),
]
WITH_SHORTCUTS = [
    *((one, target) for one in CLASSIFIERS for target in (LABELS[TWO], THREE + 10)),
    *((one, VALUES) for one in REGRESSORS + TRANSFORMERS),
    *((xgboost.XGBClassifier(**FEW), target) for target in (TWO, THREE, PAIRS)),
    (xgboost.XGBClassifier(**FEW, objective="multi:softmax"), THREE),
    (xgboost.XGBRFClassifier(**FEW), TWO),
    (xgboost.XGBRegressor(**FEW), PAIRS),
    (linear_model.Ridge(), PAIRS),
]


class Doubled(linear_model.LinearRegression):
    """It differs only for rows that no trial would hold."""

    def predict(self, X):
        return super().predict(X) * np.where(X[:, 0] == 7, 2, 1)


OTHERS = [
    (Doubled(), VALUES),
    (make_pipeline(preprocessing.MinMaxScaler(), PCA(2), tree.DecisionTreeRegressor()), VALUES),
    (SimpleImputer(missing_values=7), VALUES),
    (SimpleImputer(strategy="constant", fill_value=3), VALUES),
    (preprocessing.StandardScaler().set_output(transform="pandas"), VALUES),
    (linear_model.RidgeClassifier(), PAIRS),
    (ensemble.RandomForestRegressor(**FEW), PAIRS),
    (xgboost.XGBClassifier(**FEW, booster="gblinear"), TWO),
    (xgboost.XGBClassifier(**FEW, objective="multi:softprob", num_class=2), TWO),
    (lightgbm.LGBMClassifier(**FEW, pred_early_stop=True, verbose=-1), TWO),
]


def tables(seed):
    random = np.random.default_rng(seed)
    for dtype in (np.float64, np.float32, np.float16, np.int64, np.int32, bool):
        for rows in (1, 9):
            yield (random.normal(size=(rows, WIDTH)) * 5).astype(dtype)
    for odd in (np.nan, np.inf, -np.inf, 1e300, 1e30, 0, 7):
        table = random.normal(size=(4, WIDTH))
        table[random.integers(4), [0, random.integers(WIDTH)]] = odd
        yield from (table, table.astype(np.float32))
    yield np.array([[np.nan, np.inf, 1, 2, 3]])
    yield np.full((2, WIDTH), 2**60 + 1)
    yield X[:4].astype(object)
    yield from (X[:2, :-1], np.ones((1, WIDTH + 1)), X[0], X[:0], X[:2, :, np.newaxis])


def outcome(method, table):
    try:
        return method(table.copy())
    except Exception as error:
        return type(error), str(error).partition("\n")[0].rpartition("] ")[2]  # less XGBoost's time


def assert_same(model, seed=0):
    for name in filter(lambda name: hasattr(model, name), METHODS):
        fast, public = fastest_method(model, name), getattr(model, name)
        for table in tables(seed):
            found, expected = outcome(fast, table), outcome(public, table)
            assert type(found) is type(expected), (name, table, found, expected)
            if isinstance(expected, tuple):
                assert found == expected
            else:
                np.testing.assert_array_equal(found, expected, strict=True)


def library_calls(method, table):
    """The functions of the libraries' Python code that a call runs."""
    called = []

    def note(frame, event, _):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if event == "call" and package in ("sklearn", "xgboost", "lightgbm"):
            called.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        method(table)
    finally:
        sys.setprofile(None)
    return called


def named(value):
    return type(value).__name__ if hasattr(value, "fit") else ""


@pytest.mark.parametrize(("model", "target"), WITH_SHORTCUTS, ids=named)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_known_estimator_skips_its_checks_and_answers_the_same(model, target, dtype):
    model = clone(model).fit(X.astype(dtype), target)
    assert_same(model, seed=np.dtype(dtype).itemsize)
    names = ["predict" if hasattr(model, "predict") else "transform"]
    if is_classifier(model) and hasattr(model, "predict_proba"):
        names.append("predict_proba")
    for name in names:
        assert library_calls(fastest_method(model, name), X[:1]) == []


@pytest.mark.parametrize(("model", "target"), OTHERS, ids=named)
def test_any_other_estimator_answers_the_same(model, target):
    assert_same(clone(model).fit(X, target))


def test_an_estimator_that_stopped_early_ends_at_its_best_iteration():
    noise = np.random.default_rng(2).permutation(TWO)
    boosted = xgboost.XGBClassifier(n_estimators=30, early_stopping_rounds=4, n_jobs=1)
    boosted.fit(X, TWO, eval_set=[(X, noise)], verbose=False)
    assert boosted.best_iteration + 1 < boosted.get_booster().num_boosted_rounds()
    light = lightgbm.LGBMClassifier(n_estimators=30, n_jobs=1, verbose=-1)
    light.fit(X, TWO, eval_set=[(X, noise)], callbacks=[lightgbm.early_stopping(4, verbose=False)])
    for model in (boosted, light):
        assert_same(model)
        assert library_calls(fastest_method(model, "predict_proba"), X[:1]) == []


def test_categories_codes_answer_the_same():
    codes = np.abs(X).astype(int) % 4
    kinds = ["c"] * WIDTH
    boosted = xgboost.XGBRegressor(**FEW, feature_types=kinds, enable_categorical=True)
    assert_same(boosted.fit(codes, codes[:, 0] == 2))
    light = lightgbm.LGBMRegressor(**FEW, min_data_per_group=5, verbose=-1)
    assert_same(light.fit(codes, codes[:, 1] == 2, categorical_feature=[0, 1]))


def test_a_shortcut_that_the_library_contradicts_is_not_taken():
    method = with_shortcut(lambda table: table * 2, lambda table: table * 2.0, WIDTH)
    assert method(np.ones((1, WIDTH), np.int64)).dtype == np.int64
    method = with_shortcut(lambda table: table + 1, lambda table: table, WIDTH)
    assert method(np.zeros((1, WIDTH))).all()


def test_a_large_table_goes_to_the_library_which_may_use_threads():
    method = fastest_method(ensemble.RandomForestRegressor(2, n_jobs=2).fit(X, VALUES), "predict")
    assert not library_calls(method, np.ones((MAX_SMALL_ROWS, WIDTH)))
    assert library_calls(method, np.ones((MAX_SMALL_ROWS + 1, WIDTH)))


@pytest.mark.parametrize(
    "model", [xgboost.XGBRegressor(**FEW), lightgbm.LGBMRegressor(**FEW, verbose=-1)], ids=named
)
def test_threads_that_share_a_booster_get_their_own_answers_from_any_layout(model):
    method, expected = fastest_method(model.fit(X, VALUES), "predict"), model.predict(X)
    columns_first = np.asfortranarray(X)
    parts = [slice(start, start + 1 + start % 3, 1 + start % 2) for start in range(140)] * 4
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda rows: method(columns_first[rows]), parts)
    for rows, one in zip(parts, found, strict=True):
        np.testing.assert_array_equal(one, expected[rows])


@pytest.mark.parametrize(
    "model",
    [
        xgboost.XGBRegressor(n_estimators=3, n_jobs=2),
        lightgbm.LGBMRegressor(n_estimators=3, n_jobs=2, verbose=-1),
        ensemble.RandomForestRegressor(3, n_jobs=2),
    ],
    ids=named,
)
def test_a_small_table_wakes_no_other_thread(model):
    method = fastest_method(model.fit(X, VALUES), "predict")

    def others_ran():
        threads = {one.id for one in psutil.Process().threads()} - {threading.get_native_id()}
        return sum(sum(psutil.Process(one).num_ctx_switches()) for one in threads)

    before = others_ran()
    for rows in (1, 64) * 100:
        method(X[:rows])
    assert others_ran() - before < 100


def test_served_models_answer_as_their_libraries_and_batch_by_default(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcde"))
    scaled = make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression())
    voters = [
        ("x", xgboost.XGBClassifier(n_estimators=3, n_jobs=2)),
        ("l", lightgbm.LGBMClassifier(n_estimators=3, n_jobs=2, verbose=-1)),
    ]
    models = {"scaled": scaled, "vote": ensemble.VotingClassifier(voters, voting="soft")}
    for name, model in models.items():
        save(model.fit(frame, THREE), tmp_path / name / "1/model.joblib")
    with serve(tmp_path) as server, server.grpc_client() as client:
        for name, model in models.items():
            columns = {column: frame[column].to_numpy()[:3] for column in "ebdac"}
            for inputs in ({"x": X[:3]}, columns):
                found = server.infer(name, inputs, ["predict_proba"])["predict_proba"]
                np.testing.assert_allclose(found, model.predict_proba(frame[:3]), rtol=1e-12)
            assert client.get_model_config(name).config.HasField("dynamic_batching")
