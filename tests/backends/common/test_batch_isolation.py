"""Requests that share a batch do not change one another's answers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xgboost
from estimator_models import X, Y, logistic, save
from harness import serve, signature, write_model
from onnx_models import DOUBLE, write_onnx
from sklearn.compose import make_column_transformer
from sklearn.decomposition import NMF, PCA
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler, scale
from sklearn.svm import SVC

from pyruntime.backends.sklearn.backend import find_row_mixing_part

ONE = "instance_group { count: 1 }"
CENTRE = """(float[n, 2] X) => (float[n, 2] Y) <int64[1] first = {0}> {
    mean = ReduceMean(X, first)
    Y = Sub(X, mean)
}"""
RUNNING_TOTAL = "(int64[n] X) => (int64[n] Y) <int64 first = {0}> { Y = CumSum(X, first) }"
SOFTMAX = "(float[n, m] X) => (float[n, m] Y) { Y = Softmax <axis = 1> (X) }"


class Own(LinearRegression):
    pass


def standardized():
    return make_pipeline(FunctionTransformer(scale)).fit(X)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save(logistic(), root / "plain/1/model.joblib")
    save(standardized(), root / "across/1/model.joblib")
    declared = 'backend: "sklearn" max_batch_size: 8 ' + signature(fields="dims: [4]")
    save(standardized(), write_model(root, "declared", declared) / "1/model.joblib")
    asked = 'backend: "sklearn" max_batch_size: 8'
    save(standardized(), write_model(root, "asked", asked) / "1/model.joblib")
    graphs = {"double": DOUBLE, "softmax": SOFTMAX, "centre": CENTRE, "total": RUNNING_TOTAL}
    for name, graph in graphs.items():
        write_onnx(root, name, graph, ONE)
    write_onnx(root, "centre_asked", CENTRE, f"max_batch_size: 8 {ONE}")
    with serve(root) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "batches"),
    [
        *((name, True) for name in ("plain", "asked", "double", "softmax", "centre_asked")),
        *((name, False) for name in ("across", "declared", "centre", "total")),
    ],
)
def test_a_model_is_batched_if_it_asks_or_its_rows_are_independent(server, model, batches):
    with server.http_client() as client:
        assert ("dynamic_batching" in client.get_model_config(model)) == batches


def test_an_estimator_that_looks_across_rows_sees_one_callers_alone(server):
    tables = [X[start : start + 3] for start in range(0, 144, 3)]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda x: server.infer("across", {"x": x})["transform"], tables))
    np.testing.assert_allclose(answers, [scale(table) for table in tables])


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(SimpleImputer(), StandardScaler(), PCA(2), SVC()),
        make_pipeline(FunctionTransformer(np.log1p), xgboost.XGBClassifier(n_estimators=2)),
        make_column_transformer((OneHotEncoder(), [0]), ("passthrough", [1]), remainder=PCA()),
        GridSearchCV(RandomForestClassifier(3), {"max_depth": [2]}, cv=2, scoring="accuracy"),
        VotingClassifier([("a", GradientBoostingClassifier(n_estimators=2)), ("b", SVC())]),
    ],
)
def test_ordinary_estimators_have_independent_rows(model):
    assert find_row_mixing_part(model.fit(X, Y)) is None


def test_a_function_of_one_text_keeps_rows_independent():
    model = make_pipeline(TfidfVectorizer(analyzer=lambda text: text.split()), LogisticRegression())
    assert find_row_mixing_part(model.fit(["a b", "c"], [0, 1])) is None


@pytest.mark.parametrize(
    ("model", "part"),
    [
        (make_pipeline(StandardScaler(), Own()), "Own"),
        (make_column_transformer((FunctionTransformer(lambda x: x / x.max()), [0])), "lambda"),
        (GridSearchCV(make_pipeline(FunctionTransformer(scale), SVC()), {}, cv=2), "scale"),
        (make_pipeline(NMF(2, tol=1), SVC()), "NMF"),
        (DummyClassifier(strategy="uniform", random_state=0), "DummyClassifier"),
    ],
)
def test_the_part_that_may_look_across_rows_is_found(model, part):
    assert part in find_row_mixing_part(model.fit(X, Y))
