"""Models that declare no tensors, and the parameters that travel with a tensor."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
from harness import infer_inputs, serve, write_ensemble, write_model

PRELUDE = """
import json
import numpy as np
import triton_python_backend_utils as pb_utils
class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse(outputs(one, requests)) for one in requests]
def text(name, value):
    return pb_utils.Tensor(name, np.array([json.dumps(value)], object))
"""

ECHO = """
def outputs(request, requests):
    names = [tensor.name() for tensor in request.inputs()]
    return [*request.inputs(), text("names", names), text("batch", len(requests))]
"""
TAG = """
def outputs(request, requests):
    parameters = {"content_type": "np", "n": -3, "ratio": 0.5, "flag": True}
    return [pb_utils.Tensor("Y", request.inputs()[0].as_numpy(), parameters)]
"""
READ_TAGS = """
def outputs(request, requests):
    return [text("tags", [tensor.parameters() for tensor in request.inputs()])]
"""
CALL_ECHO = """
def outputs(request, requests):
    inputs = [pb_utils.Tensor("same", np.array([i]), {"place": i}) for i in range(2)]
    call = pb_utils.InferenceRequest(model_name="echo", inputs=inputs, requested_output_names=[])
    got = call.exec().output_tensors()[:2]
    return [text("got", [[t.name(), t.as_numpy().item(), t.parameters()] for t in got])]
"""
BAD_TAG = """
def outputs(request, requests):
    return [pb_utils.Tensor("Y", np.zeros(1), {"nested": [1]})]
"""
OPEN = 'backend: "python"\n'
X = 'input { name: "X" data_type: TYPE_FP32 dims: [-1] }\n'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("open")
    batching = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
    write_model(root, "echo", OPEN, PRELUDE + ECHO)
    write_model(root, "batched", OPEN + batching, PRELUDE + ECHO)
    write_model(root, "cached", OPEN + "response_cache { enable: true }", PRELUDE + ECHO)
    write_model(root, "no_outputs", OPEN + X, PRELUDE + ECHO)
    y = 'output { name: "Y" data_type: TYPE_FP32 dims: [-1] }'
    write_model(root, "tag", OPEN + X + y, PRELUDE + TAG)
    write_model(root, "read_tags", OPEN, PRELUDE + READ_TAGS)
    write_model(root, "call_echo", OPEN, PRELUDE + CALL_ECHO)
    write_model(root, "bad_tag", OPEN, PRELUDE + BAD_TAG)
    steps = [("tag", {"X": "X"}, {"Y": "y"}), ("read_tags", {"any": "y"}, {"tags": "tags"})]
    write_ensemble(
        root, "chain", steps, X + 'output { name: "tags" data_type: TYPE_STRING dims: [1] }'
    )
    (root / "chain/1").mkdir()
    flags = ["--disable-auto-complete-config", "--cache-config=local,size=1048576"]
    with serve(root, *flags) as server:
        yield server


def read(outputs, name):
    return json.loads(outputs[name][0])


def test_any_tensors_go_in_and_all_come_out(server):
    arrays = {"a": np.arange(6).reshape(2, 3), "b": np.array([b"x"], object)}
    outputs = server.infer("echo", arrays)
    assert list(outputs) == ["a", "b", "names", "batch"]
    np.testing.assert_array_equal(outputs["a"], arrays["a"], strict=True)


def test_repeated_names_keep_their_order(server):
    inputs = [infer_inputs(tritonclient.grpc, {"x": np.array([i])})[0] for i in (7, 8)]
    with server.grpc_client() as client:
        response = client.infer("echo", inputs).get_response()
    assert [output.name for output in response.outputs[:2]] == ["x", "x"]
    assert [np.frombuffer(raw, int).item() for raw in response.raw_output_contents[:2]] == [7, 8]


def test_a_batch_counts_requests_however_unlike_they_are(server):
    requests = [{"a": np.zeros((5, 2))}, {"b": np.array(1)}, {"a": np.zeros(9), "c": np.ones(1)}]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda arrays: server.infer("batched", arrays), requests))
    assert [read(one, "names") for one in answers] == [list(arrays) for arrays in requests]
    assert [read(one, "batch") for one in answers] == [3, 3, 3]


def test_the_cache_tells_requests_apart_by_the_order_of_their_inputs(server):
    one = np.ones(1)
    for names in (["a", "b"], ["b", "a"], ["a", "b"]):
        assert read(server.infer("cached", dict.fromkeys(names, one)), "names") == names
    assert server.statistics("cached").inference_stats.cache_hit.count == 1


def test_a_model_that_declares_an_input_is_not_schemaless(server):
    assert server.infer("no_outputs", [1]) == {}


def test_a_tensors_parameters_reach_the_next_step(server):
    (tags,) = read(server.infer("chain", [1]), "tags")
    assert tags == {"content_type": "np", "n": -3, "ratio": 0.5, "flag": True}


def test_a_tensor_without_parameters_has_none(server):
    assert read(server.infer("read_tags", [1]), "tags") == [{}]


def test_parameters_go_to_a_called_model_and_come_back(server):
    got = read(server.infer("call_echo", [1]), "got")
    assert got == [["same", 0, {"place": 0}], ["same", 1, {"place": 1}]]


def test_a_parameter_must_be_a_scalar(server):
    with pytest.raises(tritonclient.grpc.InferenceServerException, match="'nested' must be a bool"):
        server.infer("bad_tag", [1])


def test_generate_makes_inputs_of_texts_arrays_and_objects(server):
    body = {"id": "7", "a": "text", "b": [[1, 2]], "n": 3, "parameters": {"c": {"k": 1}, "d": "e"}}
    url = f"http://{server.http}/v2/models/echo/generate"
    with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
        found = json.load(reply)
    assert json.loads(found["names"]) == ["a", "b", "c"]
    assert (found["a"], found["b"], json.loads(found["c"])) == ("text", [1, 2], {"k": 1})
