"""The lightgbm backend, on its own and standing in for KServe's and MLServer's."""

import json

import lightgbm
import numpy as np
import pandas as pd
import pytest
import yaml
from estimator_models import FLOWERS, IRIS, X, Y, save
from harness import serve, write_model
from manifest_writing import inference_service, seldon_model
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from tritonclient.utils import InferenceServerException
from wire import fetch

NAMES = [name.replace(" ", "_") for name in IRIS.feature_names]
SHOPS = pd.DataFrame(
    {
        "town": pd.Categorical(["Oslo", "Köln", "Bern"] * 40),
        "size": np.arange(120) % 7.0,
        "zone": pd.Categorical([30, 10, 20, 40] * 30),
    }
)


def train(table, target, categorical="auto", **settings):
    settings |= {"num_threads": 1, "verbose": -1, "min_data_in_leaf": 2, "max_cat_to_onehot": 8}
    rows = lightgbm.Dataset(table, target, categorical_feature=categorical)
    return lightgbm.train(settings, rows, 5)


def write(path, text, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, **options)


IRISES = train(pd.DataFrame(X, columns=IRIS.feature_names), Y, objective="multiclass", num_class=3)
UNNAMED = train(X, Y == 1, objective="binary")
SALES = train(SHOPS, SHOPS["town"].cat.codes * 10 + SHOPS["zone"].cat.codes)

# As float32, all these times would be two or three numbers.
VISITS = pd.DataFrame({"time": 1_700_000_000 + np.arange(120), "zone": SHOPS["zone"]})
SPENT = np.arange(120) + VISITS["zone"].cat.codes * 20
REGRESSOR = {"n_estimators": 5, "n_jobs": 1, "verbose": -1, "min_child_samples": 2}
PICKLED = {
    "pickled": lightgbm.LGBMRegressor(**REGRESSOR),
    "searched": GridSearchCV(lightgbm.LGBMRegressor(**REGRESSOR), {"max_depth": [4]}, cv=2),
    "piped": make_pipeline("passthrough", lightgbm.LGBMRegressor(**REGRESSOR)),
}
# Neither file says that "zone" is the column whose categories it lists.
ZONES = SHOPS[["size", "zone"]]
UNCLEAR = {
    "ordered": train(ZONES.assign(zone=ZONES["zone"].cat.as_ordered()), SPENT),
    "other": train(ZONES, SPENT, categorical=["size"]),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("lightgbm")
    text = IRISES.model_to_string()
    write(root / "models/iris/1/model.txt", text)
    write(root / "models/windows/1/model.txt", text + "\n\n", encoding="utf-8-sig", newline="\r\n")
    write(root / "models/unnamed/1/model.txt", UNNAMED.model_to_string())
    write(root / "models/sales/1/model.txt", SALES.model_to_string(), encoding="utf-8")
    for name, model in PICKLED.items():
        save(model.fit(VISITS, SPENT), root / f"models/{name}/1/model.joblib")
    for name, booster in UNCLEAR.items():
        write(root / f"models/{name}/1/model.txt", booster.model_to_string())
    write(root / "stored/model.bst", text)
    documents = [
        inference_service(
            "kserve", {"lightgbm": {"storageUri": "stored", "args": ["--nthread=1"]}}
        ),
        seldon_model("seldon", "stored", requirements=["lightgbm"]),
    ]
    (root / "models.yaml").write_text(yaml.dump_all(documents))
    with serve(root / "models", f"--graph={root}/models.yaml") as server:
        yield server


def predict_v1(server, body, model="kserve"):
    return fetch(server.http, f"/v1/models/{model}:predict", json.dumps(body).encode()).json()


@pytest.mark.parametrize("model", ["iris", "windows"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64, np.uint8])
@pytest.mark.parametrize("rows", [1, 150, 1500])
def test_an_array_gets_lightgbms_answer(server, model, dtype, rows):
    table = np.tile(X, (10, 1))[:rows].astype(dtype)
    found = server.infer(model, {"x": table})["predict"]
    np.testing.assert_array_equal(found, IRISES.predict(table), strict=True)


def test_missing_and_infinite_values_and_no_rows_are_taken(server):
    table = np.array([[np.nan, 3, np.inf, 1], [5, -np.inf, np.nan, np.nan]])
    found = server.infer("unnamed", {"x": table})["predict"]
    np.testing.assert_array_equal(found, UNNAMED.predict(table), strict=True)
    assert server.infer("iris", {"x": X[:0]})["predict"].shape == (0, 3)


def test_it_batches_by_default(server):
    with server.grpc_client() as client:
        assert client.get_model_config("iris").config.HasField("dynamic_batching")


def test_columns_go_by_name_or_if_the_model_has_none_by_position(server):
    for names in (NAMES, IRIS.feature_names):
        columns = dict(reversed(list(zip(names, FLOWERS.T, strict=True))))
        found = server.infer("iris", columns)["predict"]
        np.testing.assert_array_equal(found, IRISES.predict(FLOWERS))
    found = server.infer("unnamed", dict(zip("dcba", FLOWERS.T, strict=True)))["predict"]
    np.testing.assert_array_equal(found, UNNAMED.predict(FLOWERS))


def test_columns_hold_categories_and_a_bare_array_holds_their_codes(server):
    rows = [["Oslo", 1, 10], ["Köln", 2, 40], ["Rome", 3, 20], [None, 4, 11]]
    frame = pd.DataFrame(rows, columns=SHOPS.columns).astype(
        {"town": "category", "zone": "category"}
    )
    expected = SALES.predict(frame).tolist()
    assert len(set(expected)) > 2
    for instances in (rows, [dict(zip(SHOPS.columns, row, strict=True)) for row in rows]):
        assert predict_v1(server, {"instances": instances}, "sales")["predictions"] == expected
    codes = np.array([[2, 1, 0], [1, 2, 3.0]])
    assert server.infer("sales", {"x": codes})["predict"].tolist() == expected[:2]
    wrong = {"instances": [{"town": "Oslo", "size": 1, "zone": "10"}]}
    assert "its categories are numbers" in predict_v1(server, wrong, "sales")["error"]


@pytest.mark.parametrize("model", PICKLED)
def test_a_pickled_model_reads_categories_and_large_integers_as_from_its_dataframe(server, model):
    expected = PICKLED[model].predict(VISITS)
    columns = {name: np.asarray(column) for name, column in VISITS.items()}
    codes = np.column_stack([VISITS["time"], VISITS["zone"].cat.codes])
    for inputs in (columns, {"x": codes}):
        np.testing.assert_array_equal(server.infer(model, inputs)["predict"], expected)


@pytest.mark.parametrize("model", UNCLEAR)
def test_columns_are_refused_where_their_categories_would_be_taken_for_codes(server, model):
    with pytest.raises(InferenceServerException, match="each category's code"):
        server.infer(model, {name: np.asarray(column) for name, column in ZONES.items()})
    codes = np.column_stack([ZONES["size"], ZONES["zone"].cat.codes])
    found = server.infer(model, {"x": codes})["predict"]
    np.testing.assert_array_equal(found, UNCLEAR[model].predict(ZONES))


@pytest.mark.parametrize(
    ("model", "inputs", "expected"),
    [
        ("iris", {"x": X[:1, :3]}, "has shape [1, 3]; the model takes [-1, 4]"),
        ("iris", dict(zip(NAMES[:3], FLOWERS.T, strict=False)), "lack the columns ['petal_width"),
        ("kserve", dict(zip("abcd", FLOWERS.T, strict=True)), "lack the columns"),
    ],
)
def test_a_wrong_request_is_the_clients_fault(server, model, inputs, expected):
    with pytest.raises(InferenceServerException) as caught:
        server.infer(model, inputs)
    assert expected in caught.value.message()
    assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"


def test_an_inference_service_takes_kserves_forms_of_a_table(server):
    frame, expected = pd.DataFrame(FLOWERS, columns=NAMES), IRISES.predict(FLOWERS).tolist()
    assert predict_v1(server, {"instances": FLOWERS.tolist()})["predictions"] == expected
    for form in ("list", "dict", "records"):
        body = {"inputs": [frame.to_dict(form)] * 2}
        assert predict_v1(server, body)["predictions"] == expected * 2
    partial = frame.drop(columns=NAMES[2]).assign(other=1)
    expected = IRISES.predict(partial.reindex(columns=NAMES)).tolist()
    assert predict_v1(server, {"inputs": [partial.to_dict("list")]})["predictions"] == expected
    assert list(server.infer("kserve", {"input-0": FLOWERS})) == ["output-0"]


def test_a_seldon_model_answers_as_mlserver_does(server):
    found = server.infer("seldon", {"x": FLOWERS})["predict"]
    np.testing.assert_array_equal(found, IRISES.predict(FLOWERS))


def test_a_model_that_cannot_be_loaded_says_why(tmp_path):
    text = IRISES.model_to_string()
    write(tmp_path / "cut/1/model.txt", text[: len(text) // 3])
    write(tmp_path / "mistaken/1/model.bst", text)
    write(write_model(tmp_path, "damaged", 'backend: "lightgbm"') / "1/a.bst", "\nend of trees x\n")
    with serve(tmp_path, "--exit-on-error=false") as server:
        log = server.log()
    assert "cut/1/model.txt: it lacks the line 'end of trees'" in log
    assert "mistaken/1/model.bst is a LightGBM model" in log
    assert f"cannot load {tmp_path}/damaged/1/a.bst" in log
    assert "Traceback" not in log
