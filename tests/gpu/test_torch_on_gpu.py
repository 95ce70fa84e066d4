"""The pytorch and huggingface backends on a GPU. PyTorch's CUDA has no stand-in."""

import json

import numpy as np
import pytest
from gpu_libraries import SIX_ROWS, at_once, parameters, reasons
from harness import serve, write_chain, write_model

torch = pytest.importorskip("torch")

from torch_models import config_of, write_exported, write_script  # noqa: E402

GPU_0 = "instance_group { kind: KIND_GPU gpus: [0] }\n"
ROWS = "max_batch_size: 8\n" + config_of("X", "Y")
PYTORCH = 'backend: "pytorch"\n' + ROWS
HUGGING_FACE = 'backend: "huggingface"' + parameters(task="text-classification")
SOURCE = """
import torch

class Double(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("two", torch.full([1], 2.0))

    def forward(self, x):
        assert x.is_cuda
        return (x * self.two).T.contiguous().T
"""


class Double(torch.nn.Module):
    """Its weights fail it unless they are where its input is."""

    def __init__(self):
        super().__init__()
        self.register_buffer("two", torch.full([1], 2.0))

    def forward(self, X):
        return X.mul_(self.two)


class Halve(torch.nn.Module):
    def forward(self, X):
        return X / torch.full([1], 2.0)  # export writes "cpu" into this call


@pytest.fixture(scope="module")
def server(tmp_path_factory, real_gpu_env):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    root = tmp_path_factory.mktemp("models")
    write_script(root, "script", Double(), PYTORCH + GPU_0)
    write_script(root, "batched", Double(), PYTORCH + GPU_0 + SIX_ROWS)
    shapes = ({0: torch.export.Dim("rows"), 1: torch.export.Dim("columns")},)
    program = torch.export.export(Halve(), (torch.ones(2, 3),), dynamic_shapes=shapes)
    write_exported(root, "exported", program, PYTORCH + GPU_0)
    write_model(root, "source", PYTORCH + GPU_0, SOURCE)
    write_chain(root, "chain", ["script", "exported", "source"], ROWS)
    write_chain(root, "rebatched", ["script", "batched", "source"], ROWS)
    with serve(root, env=real_gpu_env) as running:
        yield running


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "factor"), [("script", 2), ("exported", 0.5), ("source", 2), ("chain", 2)]
)
def test_each_kind_of_file_runs_on_the_gpu(server, model, factor):
    x = np.random.default_rng(0).random((2, 100_000), np.float32)
    np.testing.assert_array_equal(server.infer(model, x)["Y"], factor * x)


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "factor"), [("batched", 2), ("rebatched", 8)])
def test_requests_share_a_run_and_get_their_own_rows(server, model, factor):
    before = server.statistics("batched").execution_count
    xs = [np.random.default_rng(rows).random((rows, 5), np.float32) for rows in (1, 2, 3)]
    for x, outputs in zip(xs, at_once(server, model, xs), strict=True):
        np.testing.assert_array_equal(outputs["Y"], factor * x)
    assert server.statistics("batched").execution_count == before + 1


def write_classifier(root, name, group):
    transformers = pytest.importorskip("transformers")
    from huggingface_models import save_text_model

    folder = write_model(root, name, HUGGING_FACE + group)
    save_text_model(folder / "1", transformers.BertForSequenceClassification)


@pytest.mark.gpu
def test_a_hugging_face_model_answers_on_the_gpu_as_on_the_cpu(tmp_path, real_gpu_env):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    write_classifier(tmp_path, "gpu", GPU_0)
    write_classifier(tmp_path, "cpu", "instance_group { kind: KIND_CPU }")
    text = {"args": np.array([b"this film is good"], object)}
    with serve(tmp_path, env=real_gpu_env) as server:
        gpu, cpu = (json.loads(server.infer(one, text)["output"].item()) for one in ("gpu", "cpu"))
    assert gpu == pytest.approx(cpu, abs=1e-3)


@pytest.mark.skipif(bool(torch.version.cuda), reason="this build has CUDA")
def test_a_build_without_cuda_is_named_as_the_reason(fake_gpu_env, tmp_path):
    write_script(tmp_path, "script", Double(), PYTORCH + GPU_0)
    write_classifier(tmp_path, "classifier", GPU_0)
    with serve(tmp_path, "--exit-on-error=false", env=fake_gpu_env) as server:
        found = reasons(server)
    assert "was built without CUDA" in found["script"]
    assert "was built without CUDA" in found["classifier"]
