"""KServe's V1 protocol, for plain models."""

import base64
import gzip
import json
import random
import urllib.request

import pytest
from harness import serve, write_model
from inference_graphs import ask, predict, v2_body

# Each input comes back under its name in lower case, unless a parameter says "refuse".
MIRROR = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        assert "refuse" not in requests[0].parameters()
        return [
            pb_utils.InferenceResponse(
                [pb_utils.Tensor(one.name().lower(), one.as_numpy()) for one in request.inputs()]
            )
            for request in requests
        ]
"""

MODELS = {
    "rows": (4, {"X": ("FP32", [2])}),
    "text": (8, {"T": ("STRING", [1])}),
    "pair": (4, {"N": ("INT64", [1]), "B": ("BOOL", [2])}),
    "uneven": (0, {"U": ("UINT8", [-1]), "D": ("FP64", [-1, -1])}),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for name, (most, tensors) in MODELS.items():
        lines = [
            f'{field} {{ name: "{named}" data_type: TYPE_{datatype} dims: {dims} }}'
            for tensor, (datatype, dims) in tensors.items()
            for field, named in (("input", tensor), ("output", tensor.lower()))
        ]
        write_model(models, name, "\n".join([f"max_batch_size: {most}", *lines]), MIRROR)
    with serve(models, "--http-header-forward-pattern=^x-") as server:
        yield server


@pytest.mark.parametrize(
    ("name", "body", "predictions"),
    [
        ("rows", {"instances": [[1, 2.5], [3, None]], "extra": {}}, [[1, 2.5], [3, None]]),
        ("rows", {"instances": [{"X": [1, 2]}]}, [[1, 2]]),
        ("rows", {"instances": [[{"X": [1, 2]}], [{"X": [3, 4]}]]}, [[1, 2], [3, 4]]),
        ("rows", {"inputs": [[1, 2]]}, [[1, 2]]),
        ("rows", b'\xef\xbb\xbf{\r\n"instances": [[1, 2]]\r\n}\r\n', [[1, 2]]),
        ("text", {"instances": ["é", ""]}, [["é"], [""]]),
        ("text", {"instances": [{"b64": "aGk="}, {"b64": "/w=="}]}, [["hi"], [{"b64": "/w=="}]]),
        ("text", {"instances": [{"any": [1]}]}, [['{"any": [1]}']]),
        (
            "pair",
            {"instances": [{"N": 2**63 - 1, "B": [True, False]}, {"B": [False, True], "N": 2.0}]},
            [{"n": [2**63 - 1], "b": [True, False]}, {"n": [2], "b": [False, True]}],
        ),
        ("uneven", {"inputs": {"U": [1, 2], "D": [[]]}}, {"u": [1, 2], "d": [[]]}),
    ],
)
def test_instances_become_inputs_and_outputs_predictions(server, name, body, predictions):
    assert predict(server, name, body) == (200, {"predictions": predictions})


@pytest.mark.parametrize(
    ("name", "body", "words"),
    [
        ("rows", b'{"instances": [[1, 2]', "got the end at byte 21"),
        ("rows", [[1, 2]], "expected a JSON object with 'instances'"),
        ("rows", {"instances": [[1, 2], [3]]}, "has 1 items, and those before it have 2"),
        ("rows", {"instances": [[1, 2], 3]}, "expected an array"),
        ("rows", {"instances": [1, [2]]}, "expected a single value"),
        ("rows", {"instances": [[1, "2"]]}, "expected a number for FP32"),
        ("rows", {"instances": [[1, 2, 3]]}, "Expected [-1,2], got [1,3]"),
        ("rows", {"instances": [[1, 2]] * 5}, "batch-size must be <= 4"),
        ("rows", {"instances": [{"x": [1, 2]}]}, "no input 'x'; the model's inputs are 'X'"),
        ("rows", b'{"instances": %b}' % (b"[" * 50 + b"]" * 50), "nests more than 31"),
        ("text", {"instances": [{"b64": "a b="}]}, "base64 has no character ' '"),
        ("pair", {"instances": [[1, 2]]}, "an object with the keys 'N', 'B'"),
        ("pair", {"instances": [{"N": 1, "B": [True, True]}, {"N": 1}]}, "instance 1 lacks 'B'"),
        ("pair", {"instances": [{"N": 1.5}]}, "expected an integer"),
        ("uneven", {"inputs": {"U": [256]}}, "an integer from 0 to 255"),
    ],
)
def test_a_body_that_does_not_fit_is_refused(server, name, body, words):
    status, answer = predict(server, name, body)
    assert status == 400
    assert words in answer["error"]


def test_any_values_come_back_exactly(server):
    rng = random.Random(0)
    for rows, columns in [(1, 1), (3, 7), (300, 100)]:  # the last is read off the loop
        table = [
            [rng.uniform(-1, 1) * 10 ** rng.randint(-300, 300) for _ in range(columns)]
            for _ in range(rows)
        ]
        answer = predict(server, "uneven", {"inputs": {"U": [], "D": table}})
        assert answer.body["predictions"] == {"u": [], "d": table}
    blobs = [{"b64": base64.b64encode(b"\xff" + rng.randbytes(size)).decode()} for size in range(8)]
    assert predict(server, "text", {"instances": blobs}).body["predictions"] == [[b] for b in blobs]


def test_a_damaged_body_is_answered(server):
    rng = random.Random(0)
    whole = json.dumps({"instances": [{"N": [1], "B": [True, False]}] * 2}).encode()
    for _ in range(200):
        at = rng.randrange(len(whole))
        damaged = (
            whole[:at] + bytes(rng.choices(b'[]{}",:1\xff', k=rng.randrange(3))) + whole[at + 1 :]
        )
        assert predict(server, "pair", damaged).status in (200, 400)


def test_a_v2_body_gets_a_v2_answer(server):
    body = v2_body([1, 2])
    body["inputs"][0]["shape"] = [1, 2]
    assert predict(server, "rows", body).body["outputs"][0]["data"] == [1, 2]


def test_forwarded_headers_reach_the_model_and_outrank_the_body(server):
    headers = {"x-user": "ann"}
    assert predict(server, "rows", {"instances": [[1, 2]]}, {"x-user": "refuse"}).status == 500
    body = v2_body([1, 2], parameters={"x-user": "refuse"})
    body["inputs"][0]["shape"] = [1, 2]
    assert predict(server, "rows", body, headers).status == 200


def test_a_version_can_be_named(server):
    assert predict(server, "rows/versions/1", {"instances": [[1, 2]]}).status == 200
    assert predict(server, "rows/versions/2", {"instances": [[1, 2]]}).status == 404
    assert predict(server, "absent", {"instances": [[1, 2]]}).status == 404


def test_bodies_may_be_compressed(server):
    headers = {"Content-Encoding": "gzip", "Accept-Encoding": "gzip"}
    body = gzip.compress(b'{"instances": [[1, 2]]}')
    request = urllib.request.Request(f"http://{server.http}/v1/models/rows:predict", body, headers)
    with urllib.request.urlopen(request) as reply:
        assert json.loads(gzip.decompress(reply.read())) == {"predictions": [[1, 2]]}


def test_models_are_listed_and_say_whether_they_are_ready(server):
    assert ask(server, "/v1/models") == (200, {"models": sorted(MODELS)})
    assert ask(server, "/v1/models/rows") == (200, {"name": "rows", "ready": True})
    assert ask(server, "/v1/models/absent").status == 404
    assert ask(server, "/v1/models/rows:predict").status == 405
    assert ask(server, "/v1/models/rows:explain", {}).status == 501
