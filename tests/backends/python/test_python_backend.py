"""What a `TritonPythonModel` sees, and what becomes of what it returns."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
from harness import X_TO_Y, launch, refusal, serve, wait_until, write_expression, write_model
from tritonclient.utils import InferenceServerException

# Runs the code that it is sent, with `request` at hand, and returns that code's `responses`.
SCRIPTED_CONFIG = """
input [
  { name: "CODE" data_type: TYPE_STRING dims: [1] },
  { name: "X" data_type: TYPE_FP32 dims: [-1] optional: true },
  { name: "BRAIN" data_type: TYPE_BF16 dims: [-1] optional: true },
  { name: "TEXT" data_type: TYPE_STRING dims: [-1, -1] optional: true },
  { name: "FLAT" data_type: TYPE_FP32 dims: [-1, 4] reshape { shape: [-1, 2, 2] } optional: true }
]
output [
  { name: "Y" data_type: TYPE_FP32 dims: [-1] },
  { name: "JSON" data_type: TYPE_STRING dims: [1] },
  { name: "WIDE" data_type: TYPE_FP32 dims: [-1, 4] reshape { shape: [-1, 2, 2] } }
]
parameters { key: "greeting" value { string_value: "hello" } }
"""
SCRIPTED_MODEL = """
import json
import numpy as np
import triton_python_backend_utils as pb_utils
from triton_python_backend_utils import InferenceResponse, Tensor, TritonError

def tell(value):
    return [InferenceResponse([Tensor("JSON", np.array([json.dumps(value)], object))])]

def give(array, name="Y"):
    return [InferenceResponse([array if isinstance(array, Tensor) else Tensor(name, array)])]

class TritonPythonModel:
    def initialize(self, args):
        self.args = args

    def execute(self, requests):
        (request,) = requests
        def get(name):
            return pb_utils.get_input_tensor_by_name(request, name)
        code = get("CODE").as_numpy()[0].decode()
        return eval(code, globals() | {"request": request, "get": get, "args": self.args})
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_model(root, "scripted", SCRIPTED_CONFIG, SCRIPTED_MODEL, version=3)
    for name in ("random_a", "random_b"):
        write_expression(root, name, "np.random.random(4).astype(np.float32)")
    write_expression(root, "affinity", "np.float32(sorted(os.sched_getaffinity(0)))")
    for name, amount in (("many_files", 1), ("same_file_names", 2)):
        source = """
            import numpy as np
            import triton_python_backend_utils as pb_utils
            import beside, above
            from . import relative
            from package.inner import FOUR
            class TritonPythonModel:
                def execute(self, requests):
                    y = np.float32([beside.ONE, above.TWO, relative.THREE, FOUR])
                    return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)])]
        """
        folder = write_model(root, name, X_TO_Y, source)
        (folder / "1/package").mkdir()
        (folder / "1/beside.py").write_text(f"ONE = {amount}")
        (folder / "above.py").write_text("TWO = 2")
        (folder / "1/relative.py").write_text("THREE = 3")
        (folder / "1/package/inner.py").write_text("FOUR = 4")
    return root


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository, env={"PYTHONDONTWRITEBYTECODE": ""}) as running:
        yield running


@pytest.fixture
def run(server):
    def run(code, outputs=(), inputs=None, **options):
        arrays = {"CODE": np.array([code.encode()], object), **(inputs or {})}
        return server.infer("scripted", arrays, outputs, **options)

    return run


@pytest.fixture
def ask(run):
    return lambda code, **options: json.loads(run(f"tell({code})", **options)["JSON"][0])


def test_initialize_gets_tritons_arguments(ask, repository):
    args = ask("args")
    config = json.loads(args.pop("model_config"))
    assert args == {
        "model_instance_kind": "CPU",
        "model_instance_name": "scripted_0",
        "model_instance_device_id": "0",
        "model_repository": str(repository / "scripted"),
        "model_version": "3",
        "model_name": "scripted",
    }
    assert config["parameters"]["greeting"]["string_value"] == "hello"
    assert ask("pb_utils.get_model_dir()") == str(repository / "scripted" / "3")
    lookup = "pb_utils.get_output_config_by_name(json.loads(args['model_config']), 'Y')"
    assert ask(f"pb_utils.triton_string_to_numpy({lookup}['data_type']) is np.float32")


def test_request_tells_what_the_client_sent(ask):
    facts = """[request.request_id(), request.correlation_id(), request.flags(), request.timeout(),
        json.loads(request.parameters()), sorted(request.requested_output_names()),
        [tensor.name() for tensor in request.inputs()], get("X")]"""
    parameters = {"text": "é", "count": -3, "on": True}
    assert ask(facts) == ["", 0, 0, 0, {}, ["JSON", "WIDE", "Y"], ["CODE"], None]
    assert ask(
        facts,
        outputs=["JSON"],
        request_id="r1",
        sequence_id="s",
        sequence_end=True,
        priority=2,
        timeout=9,
        parameters=parameters,
    ) == ["r1", "s", 2, 9, parameters, ["JSON"], ["CODE"], None]


@pytest.mark.parametrize("size", [0, 3, 100_000])
def test_input_is_one_writable_array(ask, size):
    facts = """[get("X").as_numpy() is get("X").as_numpy(), get("X").as_numpy().flags.writeable,
        get("X").shape(), get("X").triton_dtype(), get("X").is_cpu()]"""
    assert ask(facts, inputs={"X": np.ones(size, np.float32)}) == [True, True, [size], 11, True]


def test_bytes_arrive_as_objects_and_leave_from_any_string_array(ask, run):
    text = np.array([[b"a\0", b""], ["é".encode(), b"\xff"]], object)
    assert ask("repr(get('TEXT').as_numpy().tolist())", inputs={"TEXT": text}) == repr(
        text.tolist()
    )
    for array in ("np.array([b'a', 'é', 3], object)", "np.array(['a', 'é', '3'])"):
        assert run(f"give({array}, 'JSON')")["JSON"].tolist() == [b"a", "é".encode(), b"3"]
    round_trip = (
        "pb_utils.deserialize_bytes_tensor(pb_utils.serialize_byte_tensor(np.array([b'x'])))"
    )
    assert run(f"give({round_trip}, 'JSON')")["JSON"].tolist() == [b"x"]


def test_reshape_applies_on_the_way_in_and_on_the_way_out(ask, run):
    flat = np.arange(12, dtype=np.float32).reshape(3, 4)
    assert ask("get('FLAT').shape()", inputs={"FLAT": flat}) == [3, 2, 2]
    wide = run("give(get('FLAT').as_numpy(), 'WIDE')", inputs={"FLAT": flat})["WIDE"]
    np.testing.assert_array_equal(wide, flat)


@pytest.mark.parametrize(
    "tensor",
    [
        "Tensor.from_dlpack('Y', get('X').to_dlpack())",
        "Tensor.from_dlpack('Y', get('X'))",
        "Tensor.from_dlpack('Y', np.repeat(get('X').as_numpy(), 2)[::2])",
        "Tensor('Y', np.from_dlpack(get('X')))",
        "Tensor('Y', get('X').as_numpy().astype('>f4'))",
        "Tensor('Y', np.frombuffer(b'0' + get('X').as_numpy().tobytes(), np.float32, offset=1))",
    ],
)
@pytest.mark.parametrize("size", [0, 5, 100_000])
def test_values_survive_dlpack_and_odd_layouts(run, tensor, size):
    x = np.arange(size, dtype=np.float32)
    np.testing.assert_array_equal(run(f"give({tensor})", inputs={"X": x})["Y"], x)


def test_bf16_travels_by_dlpack(run):
    inputs = {"BRAIN": np.array([1.5, -2], ml_dtypes.bfloat16)}
    y = run("give(Tensor.from_dlpack('Y', get('BRAIN').to_dlpack()))", inputs=inputs)["Y"]
    assert y.dtype == ml_dtypes.bfloat16 and y.tolist() == [1.5, -2]
    with pytest.raises(InferenceServerException, match="use to_dlpack"):
        run("get('BRAIN').as_numpy()", inputs=inputs)


def test_output_unlike_its_config_is_delivered_and_warned_about_once(run, server):
    for _ in range(2):
        y = run("give(np.ones((2, 3), np.int8), 'WIDE')")["WIDE"]
        assert (y.dtype, y.shape) == (np.int8, (2, 3))
    assert server.log().count("output 'WIDE' has shape [2,3]") == 1


def test_undeclared_and_unrequested_outputs_are_dropped(run):
    code = "[InferenceResponse([Tensor(n, np.ones(1, np.float32)) for n in ('Y', 'OTHER')])]"
    assert list(run(code)) == ["Y"]
    assert run(code, outputs=["JSON"]) == {}


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("1 / 0", r"INTERNAL.*model 'scripted' failed: ZeroDivisionError"),
        ("3", "must return a list of InferenceResponse, not int"),
        ("None", "dropped the request without a response"),
        ("[]", "one response for each of its 1 requests, not 0"),
        ("[3]", "but it holds int"),
        ("[InferenceResponse([np.ones(1)])]", "expected a list of Tensor"),
        ("give(np.ones(1, complex))", "complex128 is not a datatype"),
        ("Tensor('Y', None)", "needs a NumPy array, not NoneType"),
        ("[InferenceResponse(parameters={'a': [1]})]", "parameter 'a' must be"),
        ("[InferenceResponse(error=TritonError('oh\\udcff'))]", "INTERNAL.*oh"),
        ("[InferenceResponse([], TritonError('no', TritonError.NOT_FOUND))]", "NOT_FOUND.*no"),
    ],
)
def test_models_mistake_fails_its_request_and_nothing_else(run, server, code, error):
    before = server.statistics("scripted").inference_stats.fail.count
    with pytest.raises(InferenceServerException, match=error):
        run(code)
    assert server.statistics("scripted").inference_stats.fail.count == before + 1
    assert server.metric("pyruntime_worker_restarts", model="scripted") == 0


def test_traceback_and_logger_reach_the_log(run, server):
    with pytest.raises(InferenceServerException):
        run("pb_utils.Logger.log_warn('100% sure') or {}['missing']")
    wait_until(lambda: "KeyError: 'missing'" in server.log())
    assert "[scripted_0] 100% sure" in server.log()
    assert 'model.py", line' in server.log()


def test_each_model_imports_its_own_files_and_writes_nothing(server, repository):
    assert server.infer("many_files", [0])["Y"].tolist() == [1, 2, 3, 4]
    assert server.infer("same_file_names", [0])["Y"].tolist() == [2, 2, 3, 4]
    assert not list(repository.rglob("__pycache__"))


def test_handing_off_a_core_leaves_every_affinity_as_it_was(server):
    usable = sorted(os.sched_getaffinity(0))
    for _ in range(200):
        assert server.infer("affinity", [0])["Y"].tolist() == usable
    assert sorted(os.sched_getaffinity(server.process.pid)) == usable


def test_workers_draw_different_random_numbers(server):
    assert set(server.infer("random_a", [0])["Y"]) != set(server.infer("random_b", [0])["Y"])


def test_finalize_runs_at_shutdown(tmp_path):
    source = """
        class TritonPythonModel:
            def execute(self, requests): ...
            def finalize(self):
                print("finalized")
    """
    write_model(tmp_path, "tidy", X_TO_Y, source)
    with launch(tmp_path) as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "finalized" in server.log()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_package", "No module named 'no_such_package'"),
        ("def (", "SyntaxError"),
        ("class Other: ...", "must define a class TritonPythonModel"),
        ("import os; os._exit(7)", "exited with status 7 while loading"),
    ],
)
def test_model_that_cannot_load_stops_the_server_with_the_cause(tmp_path, source, cause):
    write_model(tmp_path, "faulty", X_TO_Y, source)
    assert cause in refusal(tmp_path)
