"""A table reaches an estimator as it was meant, or is refused."""

import base64
import json
import math

import numpy as np
import pandas as pd
import pytest
import xgboost
from estimator_models import save
from harness import X_TO_Y, serve, signature, write_expression, write_model
from inference_graphs import predict
from mlserver_protocol import Refusal, infer, tensor
from pipelines import write_pipelines
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from tritonclient.utils import InferenceServerException

import pyruntime
from pyruntime.backends.common.arrays import cast
from pyruntime.backends.common.errors import RunError
from pyruntime.backends.common.tabular.tables import decoded

PD = {"content_type": "pd"}
PEOPLE = pd.DataFrame(
    {"age": [1.0, 2, 3, 4, 5, 6], "town": [*"aaabb", np.nan], "zone": [1, 2, 1, 2, 2, 1]}
)
SHOPS = pd.DataFrame(
    {
        "shop": pd.Categorical(["c", "a", "b", "a"] * 9),
        "floor": pd.Categorical([1, 2, 2, 7] * 9),  # which are not their codes
        "size": 1.0,
    }
)
ROUNDED = """
backend: "sklearn" max_batch_size: 8
input { name: "X" data_type: TYPE_FP32 dims: [1] }
output { name: "Y" data_type: TYPE_INT64 dims: [1] }
"""


@pytest.fixture(scope="module")
def people():
    words = make_pipeline(
        SimpleImputer(strategy="constant", fill_value="none"),
        OneHotEncoder(handle_unknown="ignore"),
    )
    columns = make_column_transformer(
        (SimpleImputer(), ["age"]),
        (words, ["town"]),
        (OneHotEncoder(handle_unknown="ignore"), ["zone"]),
    )
    return make_pipeline(columns, LinearRegression()).fit(PEOPLE, [1, 12, 3, 114, 115, 1006])


@pytest.fixture(scope="module")
def shops():
    model = xgboost.XGBRegressor(n_estimators=20, enable_categorical=True, n_jobs=1)
    return model.fit(SHOPS, [10, 20, 30, 40] * 9)


def imputed(table, **options):
    """Its second step encodes the second column that the imputer leaves."""
    columns = make_column_transformer((OneHotEncoder(), [1]), remainder="passthrough")
    imputer = SimpleImputer(strategy="most_frequent", **options)
    return make_pipeline(imputer, columns, LinearRegression()).fit(table, [1, 20, 300])


@pytest.fixture(scope="module")
def server(tmp_path_factory, people, shops):
    root = tmp_path_factory.mktemp("models")
    save(people, root / "people/1/model.joblib")
    save(shops, root / "shops/1/model.json")
    texts = make_pipeline(CountVectorizer(), MultinomialNB())
    save(texts.fit(["awful", "awful film", "great"], ["no", "no", "sí"]), root / "texts/model.pkl")
    settings = {
        "implementation": "mlserver_sklearn.SKLearnModel",
        "inputs": [tensor("coded", [], "base64")],
    }
    (root / "texts/model-settings.json").write_text(json.dumps(settings))
    identity = LinearRegression(fit_intercept=False).fit([[1]], [1])
    save(identity, write_model(root, "rounded", ROUNDED) / "1/model.pkl")
    kept = make_column_transformer(("passthrough", ["town", "zone"])).fit(PEOPLE)
    save(kept, root / "kept/1/model.pkl")
    write_expression(root, "strings", "x", signature(datatype="STRING"))
    write_expression(root, "numbers", "x", X_TO_Y)
    pipelines = {
        name: f"{{steps: [{{name: {step}}}], output: {{steps: [{step}]}}}}"
        for name, step in (("to-people", "people"), ("to-strings", "strings"))
    }
    graphs = write_pipelines(tmp_path_factory.mktemp("graphs") / "all.yaml", pipelines)
    with serve(root, graphs) as server:
        yield server


def data(response):
    return response["outputs"][0]["data"]


def rows(*table):
    return pd.DataFrame(table, columns=PEOPLE.columns).astype({"town": object})


@pytest.mark.parametrize("model", ["people", "to-people"])
@pytest.mark.parametrize(
    ("towns", "content_type", "parameters"),
    [
        (["b", None], "str", PD),
        (["b", None], None, {}),
        (['"b"', "null"], "pd_json", PD),  # as MLServer's client writes it, and gRPC can
        (["Yg==", None], "base64", PD),
    ],
)
def test_null_is_a_missing_value(server, people, model, towns, content_type, parameters):
    ages, zones = tensor("age", [None, 6], None, "FP64"), tensor("zone", [2, 1], None, "INT64")
    town = tensor("town", towns, content_type)
    answer = infer(server, model, ages, town, zones, parameters=parameters)
    assert data(answer) == pytest.approx(people.predict(rows([np.nan, "b", 2], [6, np.nan, 1])))


def test_a_mixed_row_keeps_its_types(server, people):
    table = [[4, "b", 2], [None, None, 1]]
    expected = pytest.approx(people.predict(rows([4, "b", 2], [np.nan, np.nan, 1])))
    assert data(infer(server, "people", tensor("x", table, "np", shape=[2, 3]))) == expected
    assert predict(server, "people", {"instances": table}).body["predictions"] == expected
    named = [dict(zip(PEOPLE.columns, row, strict=True)) for row in table]
    assert predict(server, "people", {"instances": named}).body["predictions"] == expected
    alone = predict(server, "people", {"instances": named[1:]}).body["predictions"]
    assert alone == pytest.approx(people.predict(rows([np.nan, np.nan, 1])))


def test_an_embedded_caller_sends_a_mixed_row_as_objects(tmp_path, people):
    save(people, tmp_path / "people/1/model.joblib")
    with pyruntime.Server(model_repository=tmp_path) as server:
        answer = server.infer("people", {"x": np.array([[4, "b", 2], [6, None, 1]], object)})
        assert answer["predict"] == pytest.approx(people.predict(PEOPLE.iloc[[3, 5]]))


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"x": np.array([[4, "b", 2]], object)}, "'zone' has '2', but its categories are numbers"),
        (
            dict.fromkeys(PEOPLE.columns, np.array([2])),
            "'town' has 2, but its categories are texts",
        ),
    ],
)
def test_a_value_of_another_kind_is_not_taken_for_an_unknown_category(server, inputs, words):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{words}"):
        server.infer("people", inputs)


def test_a_mixed_result_comes_back_as_it_is(server):
    table = [[4, "b", 2], [6, None, 1]]
    (output,) = infer(server, "kept", tensor("x", table, shape=[2, 3]))["outputs"]
    assert (output["data"], output.get("parameters")) == (["b", 2, None, 1], None)
    assert predict(server, "kept", {"instances": table}).body["predictions"] == [
        ["b", 2],
        [None, 1],
    ]


@pytest.mark.parametrize("whole", [3, 2**53 + 1])
def test_an_integer_before_a_v1_tables_first_text_stays_that_integer(server, whole):
    answer = predict(server, "kept", {"instances": [[2.5, whole, "a"]] * 2})
    assert repr(answer.body["predictions"]) == repr([[whole, "a"]] * 2)


@pytest.mark.parametrize(
    ("model", "sent"),
    [
        ("strings", tensor("X", ["a", None], "str")),
        ("strings", tensor("X", ["a", 2], "np")),
        ("to-strings", tensor("X", ["a", None], "str")),
        ("numbers", tensor("X", [None], None, "FP32")),
    ],
)
def test_a_model_that_does_not_read_tables_is_not_given_loose_elements(server, model, sent):
    with pytest.raises(Refusal, match="input 'X' has a null") as refused:
        infer(server, model, sent)
    assert refused.value.status == 400


def test_a_requests_content_type_lets_any_model_have_null_as_nan(server):
    answer = infer(server, "numbers", tensor("X", [None], None, "FP32"), parameters=PD)
    assert math.isnan(*data(answer))


def test_base64_is_decoded_whether_the_request_or_the_settings_say_so(server):
    coded = [base64.b64encode(b"great great").decode()]
    assert data(infer(server, "texts", tensor("x", coded, "base64"))) == ["sí"]
    assert data(infer(server, "texts", tensor("coded", coded))) == ["sí"]


@pytest.mark.parametrize(
    ("content_type", "words"),
    [("base64", "be base64"), ("datetime", "ISO 8601"), ("pd_json", "JSON"), ("b64", "use one of")],
)
def test_what_a_content_type_cannot_read_is_refused(server, content_type, words):
    with pytest.raises(Refusal, match=f"input 'x' .*{words}") as refused:
        infer(server, "texts", tensor("x", ["great great"], content_type))
    assert refused.value.status == 400


def test_datetimes_are_decoded():
    sent = pyruntime.Tensor("t", np.array([b"2024-02-29T10:30:00Z"], object))
    assert decoded(sent, "datetime").tolist() == [pd.Timestamp("2024-02-29 10:30", tz="UTC")]


def test_xgboost_takes_categories_by_their_values(server, shops):
    expected = pytest.approx(shops.predict(SHOPS[:4]))
    columns = {name: np.array(SHOPS[name][:4].tolist()) for name in ("size", "floor")}
    for shop in (np.array([*"caba"], object), np.array([2, 0, 1, 0])):  # or text's codes
        assert server.infer("shops", columns | {"shop": shop})["predict"] == expected
    table = SHOPS[:4].to_numpy().tolist()
    assert predict(server, "shops", {"instances": table}).body["predictions"] == expected

    holes = SHOPS[:4].assign(shop=SHOPS["shop"][:4].where(lambda shop: shop != "a"))
    table[1][0] = table[3][0] = None
    answer = predict(server, "shops", {"instances": table}).body["predictions"]
    assert answer == pytest.approx(shops.predict(holes))


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (["d", 1, 1], "'shop' has 'd', which is none of the categories"),
        ([0.5, 1, 1], "'shop' has 0.5, which is none"),
        (["a", 0, 1], "'floor' has 0, which is none"),
        (["a", 1, "big"], "'size' must hold numbers"),
    ],
)
def test_xgboost_refuses_what_is_no_category(server, row, words):
    status, answer = predict(server, "shops", {"instances": [row]})
    assert (status, words in answer["error"]) == (400, True), answer


@pytest.mark.filterwarnings("ignore:Skipping features")
def test_an_imputer_may_add_and_drop_columns(tmp_path):
    table = np.array([[np.nan, 1, "a"], [np.nan, np.nan, "b"], [np.nan, 3, "a"]], object)
    cases = {
        "adds": (table[:, 1:], True),
        "drops": (table, False),
        "both": (table, True),
    }
    models = {name: imputed(rows, add_indicator=adds) for name, (rows, adds) in cases.items()}
    for name, model in models.items():
        save(model, tmp_path / name / "1/model.joblib")
    with pyruntime.Server(model_repository=tmp_path) as server:
        for name, (rows, _) in cases.items():
            answer = server.infer(name, {"x": rows})["predict"]
            assert answer == pytest.approx(models[name].predict(rows))


def test_xgboost_takes_categories_by_their_values_inside_another_estimator(tmp_path):
    table, prices = SHOPS[["floor", "size"]], [10, 20, 30, 40] * 9
    scale = make_column_transformer((StandardScaler(), ["size"]), remainder="passthrough")
    trees = xgboost.XGBRegressor(n_estimators=5, enable_categorical=True, n_jobs=1)
    models = {
        "pipeline": make_pipeline(scale.set_output(transform="pandas"), trees).fit(table, prices),
        "search": GridSearchCV(trees, {"max_depth": [2]}, cv=2).fit(table, prices),
    }
    for name, model in models.items():
        save(model, tmp_path / name / "1/model.joblib")
    with pyruntime.Server(model_repository=tmp_path) as server:
        for name, model in models.items():
            answer = server.infer(name, {"x": table[:4].to_numpy(float)})["predict"]
            assert answer == pytest.approx(model.predict(table[:4]))
            with pytest.raises(Exception, match=r"floor' has 0\.0, which is none of the categ"):
                server.infer(name, {"x": np.array([[0.0, 1.0]])})


def test_a_declared_type_never_drops_a_fraction(server):
    assert server.infer("rounded", [[3]])["Y"].tolist() == [[3]]
    with pytest.raises(InferenceServerException, match=r"INTERNAL.*INT64.*cannot hold.* 0\.75"):
        server.infer("rounded", [[0.75]])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(300, "uint8"), (-1, "uint64"), (2, "bool"), (np.nan, "int32"), (1e5, "float16"),
     (2**24 + 1, "float32"), ("False", "bool"), (None, "int8")],
)  # fmt: skip
def test_no_cast_changes_a_value(value, dtype):
    with pytest.raises(RunError, match="cannot hold"):
        cast("Y", np.array([value]), np.dtype(dtype))


@pytest.mark.parametrize(
    ("model", "inputs", "shape", "dtype"),
    [
        ("people", {name: np.empty(0) for name in PEOPLE}, (0,), np.float64),
        ("kept", {"x": np.empty((0, 3), object)}, (0, 2), object),
        ("shops", {"x": np.empty((0, 3))}, (0,), np.float32),
        ("texts", {"x": np.empty(0, object)}, (0, 1), object),
        ("rounded", {"X": np.empty((0, 1), np.float32)}, (0, 1), np.int64),
    ],
)
def test_no_rows_in_gives_no_rows_out(server, model, inputs, shape, dtype):
    (output,) = server.infer(model, inputs).values()
    assert (output.shape, output.dtype) == (shape, dtype)
    assert predict(server, model, {"instances": []}) == (200, {"predictions": []})
