import pytest
from gates import Gate
from harness import X_TO_Y, serve, write_chain, write_expression, write_model

BATCHED = """
max_batch_size: 8
input { name: "X" data_type: TYPE_FP32 dims: [2] }
output { name: "Y" data_type: TYPE_FP32 dims: [2] }
"""

TEXT = """
input { name: "X" data_type: TYPE_STRING dims: [1] }
output { name: "Y" data_type: TYPE_STRING dims: [1] }
"""

# Fails with its input as the message.
COMPLAINER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        texts = [pb_utils.get_input_tensor_by_name(r, "X").as_numpy()[0] for r in requests]
        return [pb_utils.InferenceResponse(error=pb_utils.TritonError(t.decode())) for t in texts]
"""

THREE = "".join(
    f'{role} {{ name: "{prefix}{name}" data_type: TYPE_{kind} dims: [-1] }}\n'
    for role, prefix in (("input", ""), ("output", "SAME_"))
    for name, kind in (("A", "FP64"), ("B", "INT32"), ("C", "UINT8"))
)

ECHO_THREE = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        arrays = {n: pb_utils.get_input_tensor_by_name(request, n).as_numpy() for n in "ABC"}
        assert all(x.flags.aligned for x in arrays.values())
        outputs = [pb_utils.Tensor(f"SAME_{name}", x) for name, x in arrays.items()]
        return [pb_utils.InferenceResponse(outputs)]
"""


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_expression(root, "add_one", "x + 1")
    write_expression(root, "café au lait", "x + 5")
    write_expression(root, "batched", "x", BATCHED)
    write_expression(root, "expand", "np.arange(x[0], dtype=np.float32)")
    for version in (1, 2):
        config = X_TO_Y + "version_policy { all {} }"
        write_expression(root, "versioned", f"x * 0 + {version}", config, version)
    write_expression(root, "third", "np.arange(3 * int(x[0]), dtype=np.float32)[: int(x[0])]")
    write_chain(root, "chain", ["add_one", "add_one"])
    write_model(root, "complainer", TEXT, COMPLAINER)
    write_model(root, "echo_three", THREE, ECHO_THREE)
    Gate(root, "gated").write()
    return root


@pytest.fixture(scope="session")
def server(models):
    with serve(models, "--id=under test") as running:
        yield running


@pytest.fixture(scope="session")
def grpcio_server(models):
    with serve(models, "--id=under test", "--grpc-transport=grpcio") as running:
        yield running


@pytest.fixture(params=["native", "grpcio"])
def grpc_server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def gate(models):
    return Gate(models, "gated")
