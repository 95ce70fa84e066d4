"""The tensorflow backend."""

import subprocess
import sys

import numpy as np
import pytest
from batches import FOUR_ROWS, in_one_batch
from config_parameters import parameter
from harness import serve, write_model
from tritonclient.utils import InferenceServerException
from wire import fetch

# In a process of its own, so that the tests' process need not hold TensorFlow.
EXPORT = """
import sys
import tensorflow as tf

class Model(tf.Module):
    def __init__(self):
        self.weights = tf.Variable([[1.0], [10.0]])
        self.calls = tf.Variable(0.0)

    @tf.function(input_signature=[tf.TensorSpec([None, 2], tf.float32, "x")])
    def score(self, x):
        x = tf.debugging.check_numerics(x, "x is not a number")
        return {"score": x @ self.weights, "best": tf.argmax(x, 1)}

    @tf.function(
        input_signature=[tf.TensorSpec([None], tf.string, "text"), tf.TensorSpec([], tf.int32, "n")]
    )
    def cut(self, text, n):
        return {"cut": tf.strings.substr(text, 0, n), "joined": tf.strings.reduce_join(text)}

    @tf.function(input_signature=[tf.TensorSpec([None, 1], tf.float32, "X")])
    def count(self, x):
        return {"Y": x + self.calls.assign_add(1.0)}

model = Model()
signatures = {"serving_default": model.score, "cut": model.cut, "count": model.count}
tf.saved_model.save(model, sys.argv[1], signatures)

with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    x = tf.compat.v1.placeholder(tf.float32, [None, 2], "placeholder")
    scale = tf.compat.v1.get_variable("scale", initializer=2.0)
    session.run(scale.initializer)
    tf.compat.v1.saved_model.simple_save(session, sys.argv[2], {"in": x}, {"out": x * scale})
"""
SERVICE = """
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata: {name: old}
spec:
  predictor:
    tensorflow: {storageUri: exported}
"""
ONE = "instance_group { count: 1 }"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("tensorflow")
    saved = root / "saved"
    subprocess.run([sys.executable, "-c", EXPORT, saved, root / "exported/0007"], check=True)
    signature = parameter("TF_SIGNATURE_DEF", "cut")
    for name, config in {
        "counter": f'backend: "tensorflow" {ONE} {parameter("TF_SIGNATURE_DEF", "count")}',
        "scores": FOUR_ROWS.replace("preferred_batch_size: [4]", ""),
        "texts": f'platform: "tensorflow_savedmodel" {ONE} {signature}',
    }.items():
        version = write_model(root / "models", name, config) / "1"
        version.mkdir()
        (version / "model.savedmodel").symlink_to(saved)
    (write_model(root / "models", "absent", f'backend: "tensorflow" {ONE}') / "1").mkdir()
    (root / "service.yaml").write_text(SERVICE)
    flags = (f"--graph={root}/service.yaml", "--exit-on-error=false")
    with serve(root / "models", *flags) as server:
        yield server


def test_the_signature_completes_the_config(server):
    metadata = fetch(server.http, "/v2/models/scores").json()
    assert metadata["platform"] == "tensorflow_savedmodel"
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]
    assert metadata["outputs"] == [
        {"name": "best", "datatype": "INT64", "shape": [-1, 1]},
        {"name": "score", "datatype": "FP32", "shape": [-1, 1]},
    ]


def test_a_batch_is_shared_out_and_a_bad_request_fails_alone(server):
    rows = [[[1, 2], [4, 3]], [[np.nan, 0]], [[5, 0]]]
    first, bad, last = in_one_batch(server, "scores", [{"x": np.float32(one)} for one in rows])
    assert first.result()["score"].tolist() == [[21], [34]]
    assert first.result()["best"].tolist() == [[1], [0]]
    assert last.result()["score"].tolist() == [[5]]
    assert bad.exception().status() == "StatusCode.INVALID_ARGUMENT"
    assert bad.exception().message().startswith("x is not a number")


def test_another_signature_has_strings_and_scalars(server):
    inputs = {"text": np.array([b"abc", b"d\0\0"], object), "n": np.int32([2])}
    outputs = {name: one.tolist() for name, one in server.infer("texts", inputs).items()}
    assert outputs == {"cut": [b"ab", b"d\0"], "joined": [b"abcd\0\0"]}


def test_a_tensorflow_1_export_in_tf_servings_layout_takes_any_number_of_rows(server):
    rows = np.ones((100, 2), np.float32)
    outputs = server.infer("old", {"in": rows}, model_version="7")
    np.testing.assert_array_equal(outputs["out"], rows * 2)


def test_a_missing_model_is_named(server):
    with pytest.raises(InferenceServerException):
        server.infer("absent", [1])
    assert "absent/1/model.savedmodel/saved_model.pb; put the SavedModel there" in server.log()


def test_only_a_model_whose_rows_are_independent_is_batched_unasked(server):
    with server.http_client() as client:
        assert "dynamic_batching" not in client.get_model_config("counter")
    assert server.infer("counter", [[0]])["Y"].tolist() == [[1]]  # the trial has left no trace
