"""The sklearn and xgboost backends."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost
from batches import FOUR_ROWS, in_one_batch
from estimator_models import FLOWERS, IRIS, X, Y, boosted, logistic, save
from harness import serve, write_ensemble, write_model
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from tritonclient.utils import InferenceServerException
from wire import fetch

COLUMNS = ["a", "b", "c", "d"]
PEOPLE = pd.DataFrame({"age": [20, 30, 60, 70], "town": ["Köln", "Oslo", "Köln", "Oslo"]})
DECLARED = """
max_batch_size: 8
input { name: "input__0" data_type: TYPE_FP32 dims: [4] }
output { name: "output__0" data_type: TYPE_FP32 dims: [1] }
"""


@pytest.fixture(scope="module")
def booster():
    table = xgboost.DMatrix(pd.DataFrame(X, columns=COLUMNS), Y == 1)
    booster = xgboost.train({"objective": "binary:logistic", "nthread": 1}, table, 5)
    booster.best_iteration = 1  # as early stopping leaves it
    return booster


@pytest.fixture(scope="module")
def server(tmp_path_factory, booster):
    root = tmp_path_factory.mktemp("models")
    save(logistic(), root / "iris/1/model.joblib")
    save(boosted(), root / "boosted/1/model.bst")
    save(booster, root / "booster/1/model.json")
    save(booster, root / "stopped/model.json")
    (root / "stopped/model-settings.json").write_text(
        '{"implementation": "mlserver_xgboost.XGBoostModel"}'
    )
    texts = make_pipeline(CountVectorizer(), MultinomialNB())
    save(texts.fit(["good fine", "bad awful"], ["très bien", "mal"]), root / "texts/1/model.pkl")
    columns = make_column_transformer((OneHotEncoder(), ["town"]), ("passthrough", ["age"]))
    people = make_pipeline(columns, DecisionTreeClassifier()).fit(PEOPLE, [0, 1, 2, 3])
    save(people, root / "people/1/model.joblib")
    scaler = make_column_transformer(
        (StandardScaler(), ["b", "a"]), verbose_feature_names_out=False
    )
    scaler.set_output(transform="pandas").fit(pd.DataFrame(X, columns=COLUMNS))
    save(scaler, root / "scaler/1/model.joblib")
    save(logistic(), write_model(root, "batched", f'backend: "sklearn" {FOUR_ROWS}') / "1/any.pkl")
    save(boosted(), write_model(root, "declared", DECLARED) / "1/model.ubj")
    step = ("iris", {"features": "input__0"}, {"predict_proba": "P"})
    tensors = """input { name: "input__0" data_type: TYPE_FP64 dims: [-1, 4] }
                 output { name: "P" data_type: TYPE_FP64 dims: [-1, 3] }"""
    write_ensemble(root, "ensemble", [step], tensors)
    save(DecisionTreeClassifier().fit(X, IRIS.target_names[Y]), root / "mlserver/tree.joblib")
    settings = {
        "name": "another",
        "implementation": "mlserver_sklearn.SKLearnModel",
        "parameters": {"uri": "./tree.joblib"},
    }
    text = json.dumps(settings, indent=2).replace("\n", "\r\n")
    (root / "mlserver/model-settings.json").write_text(text, encoding="utf-8-sig")
    with serve(root) as server:
        yield server


@pytest.mark.parametrize("model", ["iris", "boosted"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, np.int32, np.uint8])
def test_a_sole_input_has_any_name_and_numeric_type(server, model, dtype):
    rows = X.astype(dtype)
    expected = (logistic() if model == "iris" else boosted()).predict(rows)
    outputs = server.infer(model, {"whatever": rows})
    assert list(outputs) == ["predict"]
    assert outputs["predict"].tolist() == expected.tolist()


@pytest.mark.parametrize(("name", "model"), [("iris", logistic), ("boosted", boosted)])
def test_only_the_outputs_that_are_asked_for_come(server, name, model):
    outputs = server.infer(name, {"x": FLOWERS}, ["predict_proba"])
    assert list(outputs) == ["predict_proba"]
    np.testing.assert_allclose(outputs["predict_proba"], model().predict_proba(FLOWERS))
    both = ["predict_proba", "predict"]
    assert list(server.infer(name, {"x": FLOWERS}, both)) == both


def test_a_plain_booster_gives_what_its_objective_does(server, booster):
    expected = booster.inplace_predict(FLOWERS)
    np.testing.assert_array_equal(server.infer("booster", {"x": FLOWERS})["predict"], expected)
    shuffled = {name: FLOWERS[:, COLUMNS.index(name)] for name in "dbca"}
    np.testing.assert_array_equal(server.infer("booster", shuffled)["predict"], expected)


def test_under_mlservers_settings_a_booster_stops_at_its_best_iteration(server, booster):
    expected = booster.inplace_predict(FLOWERS, iteration_range=(0, 2))
    np.testing.assert_array_equal(
        server.infer("stopped", {"x": FLOWERS})["predict"][:, 0], expected
    )


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_texts_go_in_and_labels_come_out(server, shape):
    texts = np.array([b"awful", b"so good"], object).reshape(shape)
    assert server.infer("texts", {"x": texts})["predict"].tolist() == [b"mal", "très bien".encode()]


def test_several_inputs_are_columns_in_any_order(server):
    towns = np.array([[town.encode()] for town in PEOPLE["town"]], object)
    outputs = server.infer("people", {"town": towns, "age": PEOPLE["age"].to_numpy()})
    assert outputs["predict"].tolist() == [0, 1, 2, 3]


def test_a_transformer_gives_its_columns_and_takes_a_bare_array(server):
    expected = StandardScaler().fit(X).transform(FLOWERS)
    outputs = server.infer("scaler", {"x": FLOWERS})
    assert list(outputs) == ["b", "a"]
    np.testing.assert_allclose(outputs["a"], expected[:, 0])
    whole = server.infer("scaler", {"x": FLOWERS}, ["transform"])["transform"]
    np.testing.assert_allclose(whole, expected[:, [1, 0]])


def test_declared_tensors_keep_their_names_types_and_shapes(server):
    (output,) = server.infer("declared", {"input__0": FLOWERS.astype(np.float32)}).values()
    assert (output.dtype, output.tolist()) == (np.float32, [[0], [1], [2]])


def test_a_model_with_no_config_can_be_an_ensembles_step(server):
    outputs = server.infer("ensemble", {"input__0": FLOWERS})
    np.testing.assert_allclose(outputs["P"], logistic().predict_proba(FLOWERS))


def test_a_folder_of_mlservers_answers_as_mlserver_does(server):
    tensor = {"name": "predict", "datatype": "FP32", "shape": [1, 4], "data": [[5, 3.5, 1.4, 0.2]]}
    body = json.dumps({"inputs": [tensor]}).encode()
    assert fetch(server.http, "/v2/models/mlserver/infer", body).json()["outputs"] == [
        {
            "name": "predict",
            "datatype": "BYTES",
            "shape": [1, 1],
            "parameters": {"content_type": "np"},
            "data": ["setosa"],
        }
    ]


def test_requests_in_a_batch_get_their_own_rows_and_their_own_errors(server):
    requests = [{"x": X[:2]}, {"x": X[50:53]}, {"y": X[100:101].astype(np.float32)}, {"x": X[-1:]}]
    answers = [
        one.result()["predict"].tolist() for one in in_one_batch(server, "batched", requests)
    ]
    assert answers == [[0, 0], [1, 1, 1], [2], [2]]
    assert server.statistics("batched").execution_count == 1

    requests[1] = {"x": np.full((1, 4), np.nan)}
    first, bad, _, last = in_one_batch(server, "batched", requests)
    assert "contains NaN" in str(bad.exception())
    assert [one.result()["predict"].tolist() for one in (first, last)] == [[0, 0], [2]]


@pytest.mark.parametrize(
    ("model", "inputs", "outputs", "expected"),
    [
        ("iris", {"x": X[:, :3].copy()}, [], "X has 3 features, but LogisticRegression is expec"),
        ("iris", {}, [], "the request has no input"),
        ("iris", {"x": X}, ["score"], "no output 'score'; it has ['predict', 'predict_proba', "),
        ("boosted", {"x": X[:1, :3]}, [], "has shape [1, 3]; the model takes [-1, 4]"),
        ("boosted", {"x": X[0]}, [], "has shape [4]; the model takes [-1, 4]"),
        ("booster", {"x": X}, ["predict_proba"], "no output 'predict_proba'; it has ['predict']"),
        ("people", {"age": Y, "city": Y}, [], "the inputs lack the columns ['town']"),
        ("people", {"age": Y, "town": X}, [], "input 'town' has shape [150, 4]; as one column"),
        ("texts", {"x": np.array([b"\xff"], object)}, [], "input 'x' must be UTF-8 text"),
    ],
)
def test_a_wrong_request_is_the_clients_fault(server, model, inputs, outputs, expected):
    with pytest.raises(InferenceServerException) as caught:
        server.infer(model, inputs, outputs)
    assert expected in caught.value.message()
    assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"


def test_a_model_that_cannot_be_loaded_says_why(tmp_path):
    for name in ("a.joblib", "b.pkl"):
        save(logistic(), write_model(tmp_path, "two", 'backend: "sklearn"') / "1" / name)
    save({"weights": 1}, tmp_path / "dict/1/model.pkl")
    (save(boosted(), tmp_path / "cut/1/model.json")).write_text('{"learner": ')
    for name, text in {"comma": '{\n"name": "x",\n}', "typed": '{"implementation": 3}'}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "model-settings.json").write_text(text)
    with serve(tmp_path, "--exit-on-error=false") as server:
        log = server.log()
    assert "found a.joblib, b.pkl" in log
    assert "dict/1/model.pkl holds a dict, which has none of the methods" in log
    assert f"cannot load {tmp_path}/cut/1/model.json" in log
    assert "comma/model-settings.json:" in log
    assert "typed/model-settings.json: implementation: found 3, but it must be a string" in log
    assert "Traceback" not in log
