"""`python -m pyruntime.check`."""

import pytest
from checking import run_check
from harness import ROOT, X_TO_Y, write_chain, write_ensemble, write_expression, write_model
from onnx_models import DOUBLE, write_onnx
from python_scripts import write_scripted

from pyruntime.tools.check import main

TYPOS = """\
# A comment with { and " in it.
backend: "python"
max_batchsize: 8
colour { of: "the { model" }
input [
  { name: "A" data_type: FP32 dims: [1] },
  {
    name: "B"
    data_type: TYPE_FP32
    dims: [0]
  }
]
output { name: "Y" data_type: TYPE_FP32 dims: [1] }
dynamic_batching {
  preferred_batch_size: [16]
}
"""

MISWIRED = """\
platform: "ensemble"
input { name: "X" data_type: TYPE_FP32 dims: [-1] }
output { name: "Y" data_type: TYPE_FP32 dims: [-1] }
ensemble_scheduling { step [
  { model_name: "tokeniser" model_version: -1
    input_map { key: "X" value: "X" }
    output_map { key: "Y" value: "tokens" } },
  { model_name: "tokenizer" model_version: -1
    input_map { key: "X" value: "tokens" }
    input_map { key: "x" value: "token" }
    output_map { key: "Y" value: "Y" } }
] }
"""


@pytest.fixture
def configs_only(tmp_path, capsys):
    def run(*flags):
        status = main([f"--model-repository={tmp_path}", "--configs-only", *flags])
        return status, capsys.readouterr().out.replace(f"{tmp_path}/", "").splitlines()

    return run


def check(repository, *flags):
    done = run_check("--model-repository", repository, *flags)
    return done.returncode, done.stdout.replace(f"{repository}/", "").splitlines()


def assert_lines(lines, *expected):
    assert len(lines) == len(expected) + 1, lines
    for line, (start, words) in zip(lines, expected, strict=False):
        assert line.startswith(start) and words in line, lines


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_mistake_in_a_file_is_listed_with_its_line(tmp_path, configs_only, newline):
    write_model(tmp_path, "m", TYPOS.replace("\n", newline))
    status, lines = configs_only()
    assert status == 1 and lines[-1] == "1 model, 5 errors, 0 warnings"
    assert_lines(
        lines,
        ("m/config.pbtxt:3:1: error: ", "did you mean 'max_batch_size'?"),
        ("m/config.pbtxt:4:1: error: ", "no field 'colour'"),
        ("m/config.pbtxt:6:26: error: ", "did you mean 'TYPE_FP32'?"),
        ("m/config.pbtxt:10: error: ", "input 'B' has dims [0]"),
        ("m/config.pbtxt:15: error: ", "preferred_batch_size 16"),
    )


def test_a_lost_bracket_is_one_mistake(tmp_path, configs_only):
    write_model(tmp_path, "e", MISWIRED.replace("[-1] }", "[-1]", 1))
    assert_lines(configs_only()[1], ("e/config.pbtxt:3:1: error: ", "no field 'output'"))


def test_wiring_mistakes_are_listed_with_their_lines(tmp_path, configs_only):
    write_model(tmp_path, "tokenizer", 'backend: "python"' + X_TO_Y)
    write_model(tmp_path, "e", MISWIRED)
    assert_lines(
        configs_only()[1],
        ("e/config.pbtxt:5: error: ", "did you mean 'tokenizer'?"),
        ("e/config.pbtxt:10: error: ", "did you mean 'tokens'?"),
        ("e/config.pbtxt:10: error: ", "did you mean 'X'?"),
    )


def test_configs_only_needs_no_weights_versions_backends_or_gpus(tmp_path, configs_only):
    gpu = 'platform: "tensorrt_plan" instance_group { kind: KIND_GPU gpus: [0] }'
    write_model(tmp_path, "trt", gpu + X_TO_Y)
    write_model(tmp_path, "vino", 'backend: "openvino"' + X_TO_Y)
    write_model(tmp_path, "onnx", 'backend: "onnxruntime"')
    write_model(tmp_path, "unsaid", X_TO_Y)
    half = 'backend: "python" input { name: "X" }'
    write_model(tmp_path, "half", half, "def auto_complete_config(): ...")
    write_chain(tmp_path, "e", ["trt", "onnx", "unsaid", "half"])
    status, lines = configs_only()
    assert status == 0 and any("no backend 'openvino'" in line for line in lines)
    assert check(tmp_path)[0] == 1


def test_configs_only_knows_that_a_nested_ensemble_streams(tmp_path, configs_only):
    write_expression(tmp_path, "dec", "x", X_TO_Y + "model_transaction_policy { decoupled: true }")
    write_expression(tmp_path, "plain", "x")
    write_chain(tmp_path, "inner", ["dec"])
    write_chain(tmp_path, "deep", ["inner"])
    steps = [("deep", {"X": "X"}, {"Y": "Y"}), ("plain", {"X": "X"}, {"Y": "Z"})]
    write_ensemble(tmp_path, "e", steps, X_TO_Y + 'output {name:"Z" data_type:TYPE_FP32 dims:-1}')
    assert_lines(configs_only()[1], ("e/config.pbtxt:", "different streams"))


def test_a_misspelt_backend_is_not_taken_for_an_absent_one(tmp_path, configs_only):
    write_model(tmp_path, "m", '\nbackend: "pyhton"' + X_TO_Y)
    assert_lines(configs_only()[1], ("m/config.pbtxt:2: error: ", "did you mean 'python'?"))


def test_the_named_config_is_the_one_checked(tmp_path, configs_only):
    configs = write_expression(tmp_path, "m", "x") / "configs"
    configs.mkdir()
    (configs / "big.pbtxt").write_text(X_TO_Y + "max_batch_size: -1")
    assert configs_only()[0] == 0
    lines = configs_only("--model-config-name=big")[1]
    assert_lines(lines, ("m/configs/big.pbtxt:4: error: ", "max_batch_size"))


def test_a_repository_with_no_models_fails(configs_only):
    assert configs_only()[0] == 1


def test_a_full_check_loads_the_models(tmp_path):
    write_model(tmp_path, "crashes", X_TO_Y, "import no_such_module")
    write_onnx(tmp_path, "onnx", DOUBLE)
    write_chain(tmp_path, "e", ["onnx", "crashes"], X_TO_Y.replace("FP32", "FP64", 1))
    status, lines = check(tmp_path)
    assert status == 1
    assert_lines(
        lines,
        ("crashes: error: ", "no_such_module"),
        ("e/config.pbtxt:7: error: ", "TYPE_FP64"),  # known only from the ONNX file
    )


def test_a_models_traceback_reaches_standard_error(tmp_path):
    write_model(tmp_path, "m", X_TO_Y, "def deep(): raise KeyError\ndeep()")
    done = run_check("--model-repository", tmp_path)
    assert done.returncode == 1
    assert "line 1, in deep" in done.stderr


def test_the_servers_flags_count_as_they_do_for_the_server(tmp_path):
    write_onnx(tmp_path, "onnx", DOUBLE)  # whose default batch of 4 is too small
    write_chain(tmp_path, "e", ["onnx"], X_TO_Y + "max_batch_size: 8")
    write_scripted(tmp_path, "needy", methods="def initialize(*_): pb_utils.load_model('onnx')")
    assert_lines(check(tmp_path)[1], ("e/config.pbtxt:", "batch"), ("needy: error: ", "explicit"))
    flags = ["--backend-config=default-max-batch-size=8", "--model-control-mode=explicit"]
    assert check(tmp_path, *flags, "--http-port=9000") == (0, ["3 models, 0 errors, 0 warnings"])


def test_a_sound_repository_passes():
    assert check(ROOT / "examples/quickstart/models") == (0, ["4 models, 0 errors, 0 warnings"])
