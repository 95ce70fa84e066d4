"""CuPy's arrays are allocated in the pool, and a model cannot tell."""

import pytest
from gpu_libraries import with_libraries
from gpu_models import ADD_ONE, TAKES_GPU_INPUTS, copied, serve_on_gpus, write_step
from harness import X_TO_Y, write_chain, write_model

SOURCE = """
import cupy
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.total = 0
        {}

    def execute(self, requests):
        x = cupy.asarray(pb_utils.get_input_tensor_by_name(requests[0], "X"))
        {}
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)])]
"""
MODELS = {
    "plain": ("", "y = x * 2"),
    "keeper": ("", "y = self.total = x + self.total"),
    "own": ("cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)", "y = x * 2"),
}


@pytest.fixture(scope="module")
def server(gpu_env, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_step(root, "add", ADD_ONE)
    write_step(root, "spoil", "x = self.on_gpu(tensor); y = toy.add(x, 100, x)")
    for name, code in MODELS.items():
        config = X_TO_Y + TAKES_GPU_INPUTS + "instance_group { kind: KIND_GPU gpus: [0] }"
        write_model(root, name, config, SOURCE.format(*code))
        write_chain(root, f"through_{name}", ["add", name, "spoil"])
    with serve_on_gpus(root, env=with_libraries(gpu_env, "cupy")) as running:
        yield running


@pytest.mark.parametrize(("model", "byte_count"), [("plain", 0), ("own", 8)])
def test_an_output_is_copied_only_from_a_models_own_allocator(server, model, byte_count):
    assert server.infer(f"through_{model}", [1, 2])["Y"].tolist() == [104, 106]
    assert copied(server, model) == byte_count


def test_an_output_that_the_model_keeps_is_safe_from_the_next_step(server):
    answers = [server.infer("through_keeper", [1])["Y"].item() for _ in range(3)]
    assert answers == [102, 104, 106]
