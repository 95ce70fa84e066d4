"""`check --configs-only` names what no machine could load, and what would fail every caller."""

import json

import pytest
from config_parameters import parameter
from harness import X_TO_Y, write_model
from manifest_writing import seldon_model, write_manifests

from pyruntime.tools.check import main

ONNX, PYTHON = 'backend: "onnxruntime"\n', 'backend: "python"\n' + X_TO_Y
HUGGINGFACE, TENSORFLOW = 'backend: "huggingface"\n', 'backend: "tensorflow"\n'
LABELLED = PYTHON + 'output { name: "Z" data_type: TYPE_FP32 dims: 2 label_filename: "labels.txt" }'


@pytest.fixture
def report(tmp_path, capsys):
    def run(*flags):
        status = main([f"--model-repository={tmp_path}", "--configs-only", *flags])
        return status, capsys.readouterr().out

    return run


def settings(**fields):
    return parameter("model_settings", json.dumps(fields).replace('"', '\\"'))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ('platform: "tensorflow_graphdef"', "a GraphDef is not supported"),
        ('default_model_filename: "model.graphdef"', "a GraphDef is not supported"),
        ('backend: "pytorch"', "lists its inputs and outputs"),
        ('backend: "sklearn" input { name: "X" data_type: TYPE_FP32 dims: 4 }', "or neither"),
        ('backend: "fil"', "needs one input, named 'input__0'"),
        ('backend: "fil"', "needs the output 'output__0'"),
        ('backend: "fil"', "needs the parameter 'is_classifier'"),
        ('backend: "fil" input { name: "input__0" data_type: TYPE_FP64 dims: 4 }', "be TYPE_FP32"),
        ('backend: "fil"' + parameter("model_type", "catboost"), "or treelite_checkpoint"),
        ('backend: "fil"' + parameter("threshold", "0,5"), "it must be a number"),
        ('backend: "mlserver"', '"implementation" names a class'),
        ('backend: "tensorrt" instance_group { kind: KIND_CPU }', "runs only on a GPU"),
        ('backend: "sklearn" instance_group { kind: KIND_GPU }', "KIND_GPU is not supported"),
        (ONNX + "instance_group { kind: KIND_MODEL }", "KIND_MODEL is for"),
        (ONNX + 'instance_group { profile: "0" }', "it is for TensorRT models"),
        (PYTHON + 'runtime: "model.py"', "runtime 'model.py'"),
        (PYTHON + f'input {{ name: "Z" data_type: TYPE_FP32 dims: {[1] * 33} }}', "at most 32"),
        (ONNX + parameter("execution_mode", "parallel"), "it must be 0 or 1"),
        (TENSORFLOW + parameter("TF_INIT_OPS_FILE", "ops.json"), "'TF_INIT_OPS_FILE' is not"),
        (HUGGINGFACE + parameter("task", "any-to-any"), "'task' is 'any-to-any'"),
        (HUGGINGFACE + parameter("model_kwargs", "[]"), "it must be a JSON object"),
        (HUGGINGFACE + 'default_model_filename: "weights"', "default_model_filename is not"),
        (HUGGINGFACE + settings(parameters={"extra": {"devcie": 0}}), "did you mean 'device'?"),
        (
            HUGGINGFACE + settings(parameters={"environment_tarball": "env.tar.gz"}),
            "EXECUTION_ENV_PATH",
        ),
        (
            ONNX + 'instance_group { kind: KIND_GPU } cc_model_filenames { key: "9.0" value: "b" }',
            "cc_model_filenames is not supported",
        ),
    ],
)
def test_what_can_never_load_is_an_error(tmp_path, report, config, expected):
    write_model(tmp_path, "m", config)
    status, text = report()
    assert status == 1
    assert any(": error: " in line and expected in line for line in text.splitlines()), text


def test_parameters_that_are_harmless_or_the_models_own_pass(tmp_path, report):
    write_model(tmp_path, "python", PYTHON + parameter("anything", 1))
    write_model(tmp_path, "noted", ONNX + parameter("owner", "search"))
    write_model(tmp_path, "misspelt", ONNX + parameter("intra_op_threads", 2))
    write_model(tmp_path, "tuned", TENSORFLOW + parameter("MAX_SESSION_SHARE_COUNT", 2))
    status, text = report()
    assert status == 0
    assert "tuned/config.pbtxt:2: warning: parameter 'MAX_SESSION_SHARE_COUNT' has no" in text
    assert "did you mean 'intra_op_thread_count'?" in text
    assert text.endswith("4 models, 0 errors, 3 warnings\n")


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1), ("utf-16-le", 1)])
def test_labels_that_are_not_utf8_are_named(tmp_path, report, encoding, line):
    labels = "tea\r\ncafé\r\n" if encoding == "cp1252" else "tea\r\nmilk\r\n"
    (write_model(tmp_path, "m", LABELLED) / "labels.txt").write_bytes(labels.encode(encoding))
    status, text = report()
    assert status == 1
    assert f"'labels.txt', whose line {line} is not UTF-8" in text


def test_labels_in_utf8_pass_with_a_byte_order_mark(tmp_path, report):
    (write_model(tmp_path, "m", LABELLED) / "labels.txt").write_text("café\r\n", "utf-8-sig")
    assert report()[0] == 0


def test_a_warmup_file_that_is_too_short_is_named(tmp_path, report):
    given = '{ key: "X" value { data_type: TYPE_FP32 dims: 4 input_data_file: "x" } }'
    sample = f"batch_size: 1 inputs {given}"
    folder = write_model(tmp_path, "m", PYTHON + f"model_warmup {{ {sample} }}")
    (folder / "warmup").mkdir()
    (folder / "warmup/x").write_bytes(bytes(8))
    status, text = report()
    assert status == 1
    assert "needs 4 elements of TYPE_FP32" in text


def test_a_manifests_model_is_checked_as_far_as_its_files_are_here(tmp_path, report):
    stored = tmp_path / ".stored"
    write_model(stored, "old", 'platform: "tensorflow_graphdef"')
    (stored / "empty").mkdir()
    documents = [seldon_model(name, name) for name in ("old", "empty", "absent")]
    write_manifests(stored / "m.yaml", *documents, seldon_model("far", "s3://bucket/far"))
    status, text = report(f"--graph={stored}/m.yaml")
    assert status == 1
    assert "a GraphDef is not supported" in text
    assert text.endswith("4 models, 1 error, 0 warnings\n")
