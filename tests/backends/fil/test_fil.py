"""The fil backend, against Treelite, on which Triton's runs on a CPU."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightgbm
import numpy as np
import pytest
import treelite
import xgboost
from batches import FOUR_ROWS, in_one_batch
from estimator_models import X, Y, save
from harness import serve, write_model
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from tritonclient.utils import InferenceServerException

ROWS = X[::7].astype(np.float32)
ROWS[1, 2], ROWS[2, 3], ROWS[9, 2] = np.nan, np.inf, -np.inf
# One stump that XGBoost 2.1 saved in its binary format: 1 for a first feature of 0, and 5 for 9.
BINARY = Path(__file__).with_name("binary.model")


def boosted(target, **settings):
    booster = xgboost.train({"nthread": 1, **settings}, xgboost.DMatrix(X, target), 4)
    booster.best_iteration = 1  # which Triton ignores
    return booster


def light(target, **settings):
    settings |= {"num_threads": 1, "verbose": -1}
    return lightgbm.train(settings, lightgbm.Dataset(X, target), 4)


BINOMIAL = boosted(Y == 1, objective="binary:logistic")
SOFTMAX = boosted(Y, objective="multi:softmax", num_class=3)
LIGHT = light(Y, objective="multiclass", num_class=3)
AGAINST_ALL = light(Y, objective="multiclassova", num_class=3)
FOREST = RandomForestClassifier(5, min_samples_leaf=9, random_state=0).fit(X, Y)
STAGES = GradientBoostingClassifier(n_estimators=3).fit(X, Y)


def write_fil(root, name, model, filename, dims, more="max_batch_size: 2000", **parameters):
    parameters.setdefault("is_classifier", "true")
    config = f"""backend: "fil" {more}
        input {{ name: "input__0" data_type: TYPE_FP32 dims: {parameters.pop("takes", [4])} }}
        output {{ name: "output__0" data_type: TYPE_FP32 dims: {dims} }}"""
    for key, value in parameters.items():
        if value is not None:
            config += f'\nparameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
    path = write_model(root, name, config) / "1" / filename
    path.parent.mkdir()
    if isinstance(model, Path):
        shutil.copy(model, path)
    elif isinstance(model, xgboost.Booster):
        save(model, path)
    elif isinstance(model, lightgbm.Booster):
        model.save_model(path)
    else:
        treelite.sklearn.import_model(model).serialize(path)
    return path


def with_shap(dims):
    output = f'output {{ name: "treeshap_output" data_type: TYPE_FP32 dims: {dims} }}'
    return f"max_batch_size: 2000 {output}"


JSON, UBJ = {"model_type": "xgboost_json"}, {"model_type": "xgboost_ubj"}
TEXT, CHECKPOINT = {"model_type": "lightgbm"}, {"model_type": "treelite_checkpoint"}
PROBA = {"predict_proba": "true"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("fil")
    old = {"is_classifier": None, "output_class": "true", "algo": "ALGO_AUTO", "threshold": 0.3}
    on_gpu = "max_batch_size: 2000 instance_group { kind: KIND_GPU gpus: [0] }"
    write_fil(root, "class", BINOMIAL, "xgboost.json", [1], on_gpu, **JSON, **old)
    path = write_fil(root, "both", BINOMIAL, "xgboost.json", [2], with_shap([5]), **JSON, **PROBA)
    path.write_text(f"\n{path.read_text()}\n", encoding="utf-8-sig", newline="\r\n")
    write_fil(root, "second", BINOMIAL, "xgboost.model", [1], FOUR_ROWS, **PROBA)
    write_fil(root, "softmax", SOFTMAX, "xgboost.ubj", [3], with_shap([3, 5]), **UBJ, **PROBA)
    named = 'default_model_filename: "trees.bst"'
    write_fil(root, "unbatched", LIGHT, "trees.bst", [-1, 1], named, takes=[-1, -1], **TEXT)
    write_fil(root, "ova", AGAINST_ALL, "model.txt", [3], with_shap([15]), **TEXT, **PROBA)
    write_fil(root, "forest", FOREST, "checkpoint.tl", [3], **CHECKPOINT, **PROBA)
    write_fil(root, "stages", STAGES, "checkpoint.tl", [1], **CHECKPOINT)
    write_fil(root, "binary", BINARY, "xgboost.model", "[1] reshape {}", is_classifier="false")
    path = write_fil(root, "indented", BINARY, "xgboost.model", [1])
    path.write_text(json.dumps(json.loads(BINOMIAL.save_raw("json")), indent=2))
    with serve(root) as server:
        yield server
        assert "its configuration says" not in server.log()


def gtil(booster, rows, **options):
    is_light = isinstance(booster, lightgbm.Booster)
    convert = treelite.frontend.from_lightgbm if is_light else treelite.frontend.from_xgboost
    return treelite.gtil.predict(convert(booster), rows, nthread=1, **options)[:, 0]


def softmax(margins):
    return np.exp(margins) / np.exp(margins).sum(axis=1, keepdims=True)


EXPECTED = {
    "class": lambda rows: gtil(BINOMIAL, rows)[:, 0] > 0.3,
    "both": lambda rows: np.hstack([1 - gtil(BINOMIAL, rows), gtil(BINOMIAL, rows)]),
    "softmax": lambda rows: gtil(SOFTMAX, rows),
    "unbatched": lambda rows: gtil(LIGHT, rows).argmax(axis=1),
    "ova": lambda rows: softmax(gtil(AGAINST_ALL, rows, pred_margin=True)),
    "forest": lambda rows: FOREST.predict_proba(rows.clip(-99, 99)),
}


@pytest.mark.parametrize("model", EXPECTED)
@pytest.mark.parametrize("count", [1, len(ROWS), 1500])
def test_each_format_gives_tritons_values_and_shapes(server, model, count):
    rows = np.resize(ROWS, (count, 4))
    found = server.infer(model, {"input__0": rows}, ["output__0"])["output__0"]
    expected = EXPECTED[model](rows).astype(np.float32)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("model", ["softmax", "ova", "forest"])
def test_large_and_small_tables_at_once_get_their_own_answers(server, model):
    tables = [np.resize(np.roll(ROWS, n, axis=0), (1900 if n % 2 else 3, 4)) for n in range(40)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda rows: server.infer(model, {"input__0": rows}), tables))
    for rows, found in zip(tables, answers, strict=True):
        np.testing.assert_allclose(found["output__0"], EXPECTED[model](rows), atol=1e-6)


def test_a_checkpoint_gives_classes(server):
    found = server.infer("stages", {"input__0": X.astype(np.float32)})["output__0"]
    assert found.tolist() == STAGES.predict(X).tolist()


def test_indented_json_is_not_taken_for_the_binary_format(server):
    found = server.infer("indented", {"input__0": ROWS})["output__0"]
    assert found.ravel().tolist() == (gtil(BINOMIAL, ROWS).ravel() > 0.5).tolist()


def test_xgboosts_binary_format_loads_and_a_reshape_keeps_the_axis(server):
    rows = np.array([[0, 1, 1, 1], [9, 1, 1, 1]], np.float32)
    assert server.infer("binary", {"input__0": rows})["output__0"].tolist() == [[1], [5]]


@pytest.mark.parametrize(
    ("model", "booster", "shape"),
    [("both", BINOMIAL, (5,)), ("softmax", SOFTMAX, (3, 5)), ("ova", AGAINST_ALL, (15,))],
)
def test_shapley_values_add_up_to_each_margin(server, model, booster, shape):
    found = server.infer(model, {"input__0": ROWS})["treeshap_output"]
    assert found.shape == (len(ROWS), *shape)
    sums = found.reshape(len(ROWS), -1, 5).sum(axis=2)
    np.testing.assert_allclose(sums, gtil(booster, ROWS, pred_margin=True), atol=1e-5)


def test_requests_in_a_batch_get_their_own_rows(server):
    parts = [ROWS[:1], ROWS[9:11], ROWS[-1:]]
    futures = in_one_batch(server, "second", [{"input__0": one} for one in parts])
    for rows, future in zip(parts, futures, strict=True):
        np.testing.assert_array_equal(future.result()["output__0"], BINOMIAL.inplace_predict(rows))
    assert server.statistics("second").execution_count == 1


def test_a_model_that_asks_for_a_gpu_runs_on_the_cpu_and_batches_by_default(server):
    assert "fil models run on the CPU" in server.log()
    assert "has no effect" not in server.log()
    with server.grpc_client() as client:
        assert client.get_model_config("class").config.HasField("dynamic_batching")


def test_a_table_of_the_wrong_width_is_refused_and_one_of_no_rows_is_not(server):
    with pytest.raises(InferenceServerException, match=r"\[2, 3\]; the model takes \[-1, 4\]"):
        server.infer("unbatched", {"input__0": np.ones((2, 3), np.float32)})
    assert server.infer("unbatched", {"input__0": ROWS[:0]})["output__0"].shape == (0,)


def test_a_model_that_cannot_be_loaded_says_why(tmp_path):
    write_fil(tmp_path, "misnamed", LIGHT, "model.bst", [1], **TEXT)
    write_fil(tmp_path, "narrow", LIGHT, "model.txt", [1], takes=[3], **TEXT)
    write_fil(tmp_path, "short", LIGHT, "model.txt", [2], **TEXT, **PROBA)
    write_fil(tmp_path, "mistaken", LIGHT, "checkpoint.tl", [1], **CHECKPOINT)
    write_fil(tmp_path, "shap", FOREST, "checkpoint.tl", [1], with_shap([15]), **CHECKPOINT)
    write_fil(tmp_path, "targets", boosted(X[:, :2]), "xgboost.json", [2], **JSON)
    with serve(tmp_path, "--exit-on-error=false") as server:
        log = server.log()
    assert f"found no {tmp_path}/misnamed/1/model.txt, for the model_type lightgbm" in log
    assert "has shape [-1, 3] in the configuration, but the model takes [-1, 4]" in log
    assert "with these parameters the model gives [-1, 3]" in log
    assert "mistaken/1/checkpoint.tl as the model_type treelite_checkpoint" in log
    assert "output 'treeshap_output' needs a model in" in log
    assert "has 2 targets" in log
    assert "Traceback" not in log
