"""Which instances run on which GPU, on machines with two, with none, and with no driver."""

import ctypes.util
import json

import numpy as np
import pytest
from checking import run_check
from gpu_libraries import parameters, reasons, with_stand_ins
from gpu_models import ADD_ONE, WHERE, DriverLog, copied, numbers, serve_on_gpus, write_step
from harness import X_TO_Y, serve, write_chain, write_model
from onnx_models import DOUBLE, write_onnx
from pipelines import fetch

from pyruntime.backends.common.parameters import default_threads

# Notes where it was asked to run. With the file `cpu_only`, it cannot do so on a GPU.
SETTLER = """
import pathlib

class TritonPythonModel:
    def initialize(self, args):
        folder = pathlib.Path(args["model_repository"])
        kind, gpu = args["model_instance_kind"], args["model_instance_device_id"]
        if kind == "GPU" and gpu == "1" and (folder / "cpu_only").exists():
            raise RuntimeError("Torch not compiled with CUDA enabled")
        (folder / f"{args['model_instance_name']}.placement").write_text(f"{kind} {gpu}")

    def execute(self, requests):
        raise RuntimeError("it was asked")
"""

GROUPS = {
    "plain": "",
    "auto": "instance_group { count: 2 kind: KIND_AUTO }",
    "every": "instance_group { kind: KIND_GPU }",
    "second": "instance_group { count: 2 gpus: [1] }",
    "mixed": "instance_group [{ kind: KIND_CPU }, { kind: KIND_GPU gpus: [1] }]",
    "cpu_only": "",
}


def write_settlers(root, names):
    for name in names:
        write_model(root, name, X_TO_Y + GROUPS[name], SETTLER)
    return root


def placements(root, model):
    return sorted(path.read_text() for path in (root / model).glob("*.placement"))


def groups(server, model):
    config = fetch(server, f"/v2/models/{model}/config").body
    return [(one["kind"], one["count"], one["gpus"]) for one in config["instance_group"]]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_settlers(tmp_path_factory.mktemp("models"), GROUPS)
    (root / "cpu_only" / "cpu_only").touch()
    write_step(root, "on_0", ADD_ONE, gpu=0)
    write_step(root, "on_1", ADD_ONE, gpu=1)
    write_step(root, "where_1", WHERE, gpu=1)
    write_chain(root, "across", ["on_0", "on_1", "on_0"])
    write_chain(root, "to_where", ["on_0", "where_1"])
    return root


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return DriverLog(tmp_path_factory.mktemp("driver") / "log")


@pytest.fixture(scope="module")
def server(root, fake_gpu_env, driver):
    with serve_on_gpus(root, "--auto-use-gpus=true", env=fake_gpu_env | driver.env) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "expected", "reported"),
    [
        ("plain", ["GPU 0", "GPU 1"], [("KIND_GPU", 1, [0, 1])]),
        ("auto", ["GPU 0", "GPU 0", "GPU 1", "GPU 1"], [("KIND_GPU", 2, [0, 1])]),
        ("every", ["GPU 0", "GPU 1"], [("KIND_GPU", 1, [0, 1])]),
        ("second", ["GPU 1", "GPU 1"], [("KIND_GPU", 2, [1])]),
        ("mixed", ["CPU 0", "GPU 1"], [("KIND_CPU", 1, []), ("KIND_GPU", 1, [1])]),
    ],
)
def test_a_group_has_its_count_on_each_of_its_gpus(server, root, model, expected, reported):
    assert placements(root, model) == expected
    assert groups(server, model) == reported


def test_kind_auto_stays_on_the_cpu_without_the_flag(tmp_path, fake_gpu_env):
    root = write_settlers(tmp_path, ["plain", "auto", "second"])
    with serve_on_gpus(root, env=fake_gpu_env):
        assert placements(root, "plain") == ["CPU 0"]
        assert placements(root, "auto") == ["CPU 0", "CPU 0"]
        assert placements(root, "second") == ["GPU 1", "GPU 1"]


def test_kind_auto_falls_back_to_the_cpu(server, root):
    assert placements(root, "cpu_only") == ["CPU 0"]
    assert groups(server, "cpu_only") == [("KIND_CPU", 1, [])]
    assert "Torch not compiled with CUDA enabled" in server.log()
    body = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}]}
    assert "it was asked" in fetch(server, "/v2/models/cpu_only/infer", body).error


def test_a_tensor_crosses_between_gpus_through_pinned_memory(server, driver):
    assert server.infer("to_where", [1])["Y"].tolist() == [1]
    driver.clear()
    x, before = numbers(1_500_001), copied(server, "on_1")
    assert np.array_equal(server.infer("across", x)["Y"], x + 3)
    assert copied(server, "on_1") - before == 2 * x.nbytes
    assert all(event.split()[1] == "pinned" for event in driver.events())


def test_the_server_lists_cuda_shared_memory(server):
    assert "cuda_shared_memory" in fetch(server, "/v2").body["extensions"]


def test_a_gpu_that_is_not_there_is_a_load_error(tmp_path, fake_gpu_env):
    write_model(tmp_path, "m", X_TO_Y + "instance_group { gpus: [0, 2] }", SETTLER)
    found = run_check("--model-repository", tmp_path, env=fake_gpu_env)
    assert found.returncode == 1
    assert "config.pbtxt:4" in found.stdout
    assert "gpu id 2; this machine's are 0 to 1" in found.stdout


@pytest.fixture(params=["no driver", "no device"])
def without_gpus(request):
    """An environment, and the reason that the server gives."""
    if request.param == "no device":
        env = request.getfixturevalue("fake_gpu_env") | {"FAKE_GPU_COUNT": "0"}
        return env, "no CUDA-capable device is detected"
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a driver")
    return {}, "libcuda.so.1) is not installed"


def test_without_a_gpu_kind_auto_is_the_cpu_and_kind_gpu_an_error(tmp_path, without_gpus):
    env, reason = without_gpus
    root = write_settlers(tmp_path, ["auto", "every"])
    with serve(root, "--exit-on-error=false", env=env) as server:
        assert placements(root, "auto") == ["CPU 0", "CPU 0"]
        index = json.dumps(fetch(server, "/v2/repository/index", {}).body)
        assert "has kind KIND_GPU but no GPUs are available" in index
        assert reason in index
    assert run_check("--model-repository", root, "--configs-only", env=env).returncode == 0


def test_a_manifests_model_and_hugging_face_take_no_gpu_unasked(tmp_path, fake_gpu_env):
    folder = write_onnx(tmp_path / "store", "double", DOUBLE)
    manifest = tmp_path / "double.yaml"
    manifest.write_text(
        "apiVersion: mlops.seldon.io/v1alpha1\nkind: Model\nmetadata: {name: double}\n"
        f"spec: {{storageUri: {folder}}}"
    )
    root = tmp_path / "models"
    write_model(root, "text", 'backend: "huggingface"' + parameters(pretrained_model="./gone"), "")
    env = with_stand_ins(fake_gpu_env, "onnxruntime_gpu")
    flags = f"--graph={manifest}", "--exit-on-error=false", "--auto-use-gpus=true"
    with serve(root, *flags, env=env) as server:
        assert groups(server, "double") == [("KIND_CPU", 2, [])]
        assert "gone: no such folder" in reasons(server)["text"]
        assert "did not load on a GPU" not in server.log()


def test_instances_on_several_gpus_share_the_cores(monkeypatch):
    monkeypatch.setattr("pyruntime.backends.common.parameters.usable_cores", lambda: 16)
    assert default_threads({"instance_group": [{"count": 2, "gpus": [0, 1, 2, 3]}]}) == 4
