"""The onnxruntime backend on a GPU."""

import numpy as np
import pytest
from config_parameters import parameter
from gpu_libraries import SIX_ROWS, at_once, is_fake, reasons, with_stand_ins
from gpu_models import serve_on_gpus
from harness import write_chain
from onnx_models import DOUBLE, write_onnx

onnxruntime = pytest.importorskip("onnxruntime")
HAS_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers()

GPU_0 = "instance_group { kind: KIND_GPU gpus: [0] count: 1 }\n"
ROWS = """
max_batch_size: 8
input { name: "X" data_type: TYPE_FP32 dims: [-1] }
output { name: "Y" data_type: TYPE_FP32 dims: [-1] }
"""
NONZERO = "(float[n] X) => (int64[1, k] Y) { Y = NonZero(X) }"
SCALE = "(float[3] X, float K) => (float Y) { P = Mul(X, K) Y = ReduceSum <keepdims = 0> (P) }"
NUMBERS = "(string[2] X) => (float[2] Y) { Y = Cast <to = 1> (X) }"


def accelerator(name, **parameters):
    pairs = " ".join(f'parameters {{ key: "{k}" value: "{v}" }}' for k, v in parameters.items())
    inner = f'gpu_execution_accelerator {{ name: "{name}" {pairs} }}'
    return f"optimization {{ execution_accelerators {{ {inner} }} }}"


@pytest.fixture(scope="module")
def server(gpu_env, tmp_path_factory):
    if is_fake(gpu_env):
        gpu_env = with_stand_ins(gpu_env, "onnxruntime_gpu")
    elif not HAS_CUDA:
        pytest.skip("onnxruntime-gpu is not installed")
    root = tmp_path_factory.mktemp("models")
    for name, graph in {"nonzero": NONZERO, "scale": SCALE, "numbers": NUMBERS}.items():
        write_onnx(
            root,
            name,
            graph,
            GPU_0 + 'input { name: "X" data_type: TYPE_FP32 dims: -1 }' * (name == "nonzero"),
        )
    for name in ("outer", "inner"):
        write_onnx(root, name, DOUBLE, GPU_0 + ROWS)
    write_onnx(root, "batched", DOUBLE, GPU_0 + ROWS + SIX_ROWS)
    padding = parameter("pad_inputs", "X=0") + parameter("trim_outputs", "Y")
    write_onnx(root, "padded", DOUBLE, GPU_0 + ROWS + SIX_ROWS + padding)
    write_chain(root, "repadded", ["outer", "padded", "outer"], ROWS)
    write_chain(root, "thrice", ["outer", "inner", "outer"], ROWS)
    write_chain(root, "rebatched", ["outer", "batched", "outer"], ROWS)
    with serve_on_gpus(root, env=gpu_env) as running:
        yield running


def test_a_model_between_two_others_copies_nothing(server):
    x = np.float32([[1, 2, 3]])
    np.testing.assert_array_equal(server.infer("thrice", x)["Y"], 8 * x)
    assert server.metric("pyruntime_copied_bytes", model="inner") == 0


@pytest.mark.parametrize(("model", "factor"), [("batched", 2), ("rebatched", 8)])
def test_requests_share_a_run_and_get_their_own_rows(server, model, factor):
    before = server.statistics("batched").execution_count
    xs = [np.random.default_rng(rows).random((rows, 5), np.float32) for rows in (1, 2, 3)]
    for x, outputs in zip(xs, at_once(server, model, xs), strict=True):
        np.testing.assert_array_equal(outputs["Y"], factor * x)
    assert server.statistics("batched").execution_count == before + 1


@pytest.mark.parametrize(("model", "factor"), [("padded", 2), ("repadded", 8)])
def test_padded_requests_share_a_run_and_get_their_own_lengths(server, model, factor):
    before = server.statistics("padded").execution_count
    xs = [np.random.default_rng(n).random((n, 20 + n), np.float32) for n in (1, 2, 3)]
    for x, outputs in zip(xs, at_once(server, model, xs), strict=True):
        np.testing.assert_array_equal(outputs["Y"], factor * x, strict=True)
    assert server.statistics("padded").execution_count == before + 1


def test_an_output_may_take_its_shape_from_the_data(server):
    for x in ([0, 5, 0, 7], [0, 0], []):
        np.testing.assert_array_equal(server.infer("nonzero", x)["Y"], np.nonzero(x))


def test_scalars_and_strings_are_served(server):
    y = server.infer("scale", {"X": np.float32([1, 2, 3]), "K": np.float32([2])})["Y"]
    assert y.tolist() == [12]
    assert server.infer("numbers", {"X": np.array([b"1.5", b"2"], object)})["Y"].tolist() == [
        1.5,
        2,
    ]


def test_accelerators_become_providers_or_are_refused(fake_gpu_env, tmp_path):
    tensorrt = accelerator("tensorrt", precision_mode="FP16", max_workspace_size_bytes=1024)
    write_onnx(tmp_path, "fast", DOUBLE, "instance_group { gpus: [1] count: 1 }" + tensorrt)
    write_onnx(tmp_path, "fallen", DOUBLE, GPU_0 + accelerator("cuda", unknown_option=1))
    write_onnx(tmp_path, "graph", DOUBLE, GPU_0 + accelerator("cuda", enable_cuda_graph=1))
    write_onnx(tmp_path, "stranger", DOUBLE, GPU_0 + accelerator("rocm"))
    env = with_stand_ins(fake_gpu_env, "onnxruntime_gpu")
    with serve_on_gpus(tmp_path, "--exit-on-error=false", env=env) as server:
        assert server.infer("fast", [[1]])["Y"].item() == 2
        found, log = reasons(server), server.log()
    options = "'trt_max_workspace_size': '1024', 'trt_fp16_enable': 'True', 'device_id': '1'"
    assert f"{{'TensorrtExecutionProvider': {{{options}}}, 'CUDAExecutionProvider'" in log
    assert "could not start its CUDAExecutionProvider" in found["fallen"]
    assert "use the tensorrt backend" in found["graph"]
    assert "it must be 'tensorrt' or 'cuda'" in found["stranger"]


@pytest.mark.skipif(HAS_CUDA, reason="this build has CUDA")
def test_a_build_without_cuda_serves_only_what_did_not_ask_for_a_gpu(gpu_env, tmp_path):
    write_onnx(tmp_path, "asked", DOUBLE, GPU_0)
    write_onnx(tmp_path, "either", DOUBLE)
    flags = "--exit-on-error=false", "--auto-use-gpus=true"
    with serve_on_gpus(tmp_path, *flags, env=gpu_env) as server:
        assert server.infer("either", [[1]])["Y"].item() == 2
        assert "install onnxruntime-gpu in its place, or use KIND_CPU" in reasons(server)["asked"]
