"""Custom MLModel classes, on the real mlserver package."""

import importlib.util
import json
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import refusal, serve
from mlserver_protocol import Refusal, infer, tensor

# Importing it here would claim the protobuf names that tritonclient needs.
pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("mlserver"), reason="mlserver needs Python 3.12 or earlier"
)

PRELUDE = """
import asyncio, json, pathlib
import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec, StringCodec, StringRequestCodec, decode_args
from mlserver.errors import InferenceError
from mlserver.logging import logger
from mlserver.types import InferenceResponse, Parameters, ResponseOutput
from mlserver.utils import get_model_uri
"""

# One class with a method for each test, as each worker takes seconds to import mlserver.
MANY = """
from helper import GREETING

class Model(MLModel):
    async def load(self):
        self.weights = pathlib.Path(await get_model_uri(self.settings)).read_text()
        logger.info("the weights are read")
        return self.ready

    async def predict(self, payload):
        return await getattr(self, payload.parameters.do)(payload)

    def reply(self, value):
        return StringRequestCodec.encode_response(self.name, [json.dumps(value)])

    async def describe(self, payload):
        extra = self.settings.parameters.extra
        return self.reply([self.name, self.version, self.ready, self.weights, extra, GREETING])

    async def inspect(self, payload):
        outputs = [one.name for one in payload.outputs or []]
        return self.reply([payload.id, outputs, payload.parameters.headers])

    async def texts(self, payload):
        results = self.decode_request(payload, default_codec=StringRequestCodec)
        return self.reply([result["text"] for result in results])

    async def frame(self, payload):
        return self.encode_response(self.decode_request(payload) * 2)

    async def echo(self, payload):
        self.decode(payload.inputs[0])
        outputs = [ResponseOutput(**dict(one)) for one in payload.inputs]
        parameters = Parameters(score=0.5, nested={"a": 1})
        return InferenceResponse(model_name=self.name, outputs=outputs, parameters=parameters)

    async def cells(self, payload):
        return self.reply(self.decode_request(payload).to_numpy(object).tolist())

    async def array(self, payload):
        return self.reply(self.decode(payload.inputs[0]).tolist())

    async def fill(self, payload):
        data, datatype = json.loads(payload.parameters.data), payload.parameters.datatype
        output = ResponseOutput(name="y", datatype=datatype, shape=[len(data)], data=data)
        return InferenceResponse(model_name=self.name, outputs=[output])

    async def refuse(self, payload):
        raise InferenceError("not like that")

    async def crash(self, payload):
        return 1 / 0

    async def misshape(self, payload):
        output = ResponseOutput(name="y", datatype="FP32", shape=[3], data=[1])
        return InferenceResponse(model_name=self.name, outputs=[output])

    async def forget(self, payload):
        pass
"""

ROOTS = """
class Model(MLModel):
    @decode_args
    async def predict(self, x: np.ndarray) -> np.ndarray:
        if (x < 0).any():
            raise InferenceError("negative")
        x.max()  # which fails for no rows
        return np.hstack([np.sqrt(x), np.full_like(x, len(x))])  # and the batch's size
"""

WORDS = """
class Model(MLModel):
    async def predict(self, payload):
        rows = [repr(row) for row in self.decode_request(payload).tolist()]
        return StringRequestCodec.encode_response(self.name, rows)
"""

PIPELINE = """
apiVersion: mlops.seldon.io/v1alpha1
kind: Pipeline
metadata: {name: flow}
spec:
  steps: [{name: many}]
  output: {steps: [many]}
"""


def write(root, name, source, implementation="model.Model", **settings):
    folder = root / name
    folder.mkdir()
    (folder / "model.py").write_text(PRELUDE + textwrap.dedent(source))
    settings |= {"implementation": implementation}
    (folder / "model-settings.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("mlserver")
    folder = write(root, "many", MANY, parameters={"uri": "weights.txt", "extra": {"k": 3}})
    (folder / "weights.txt").write_text("heavy")
    (folder / "helper.py").write_text("GREETING = 'hello'")
    outputs = [{"name": "output-0", "datatype": "FP32", "shape": [-1, 2]}]
    write(root, "roots", ROOTS, max_batch_size=3, max_batch_time=60, outputs=outputs)
    arrays = {"content_type": "np"}
    write(root, "words", WORDS, max_batch_size=2, max_batch_time=60, parameters=arrays)
    graph = tmp_path_factory.mktemp("graphs") / "flow.yaml"
    graph.write_text(PIPELINE)
    with serve(root, f"--graph={graph}") as server:
        yield server


def do(server, what, *inputs, model="many", parameters=None, **fields):
    inputs = inputs or [tensor("x", ["x"])]
    return infer(server, model, *inputs, parameters={"do": what} | (parameters or {}), **fields)


def reply(response):
    return json.loads(response["outputs"][0]["data"][0])


def test_the_model_has_its_settings_files_and_log(server):
    assert reply(do(server, "describe")) == ["many", "1", True, "heavy", {"k": 3}, "hello"]
    assert "the weights are read" in server.log()


def test_the_payload_has_the_id_and_the_outputs_in_order(server):
    response = do(server, "inspect", id="7", outputs=[{"name": "z"}, {"name": "a"}])
    assert reply(response) == ["7", ["z", "a"], {}]


def test_a_pipelines_headers_reach_its_step(server):
    response = do(server, "inspect", model="flow", headers={"X-Tenant": "acme", "Cookie": "c"})
    headers = reply(response)[2]
    assert headers["x-tenant"] == "acme"
    assert "cookie" not in headers


def test_a_hugging_face_models_results_are_decoded(server):
    results = tensor("output", ['{"text": "é"}', '{"text": "b"}'], "hg_jsonlist", shape=[2, 1])
    assert reply(do(server, "texts", results)) == ["é", "b"]


def test_a_requests_content_type_is_honoured(server):
    columns = tensor("n", [1, 2], datatype="INT32"), tensor("s", ["a", "b"], "str")
    response = do(server, "frame", *columns, parameters={"content_type": "pd"})
    assert [one["data"] for one in response["outputs"]] == [[2, 4], ["aa", "bb"]]
    assert response["parameters"] == {"content_type": "pd"}


def test_a_frame_has_texts_and_missing_values_as_over_mlservers_rest(server):
    columns = [
        tensor("marked", ["a", None], "str"),
        tensor("bare", ["é", "b"]),
        tensor("mixed", [1, "b"]),
        tensor("number", [None, 2], datatype="FP64"),
    ]
    response = do(server, "cells", *columns, parameters={"content_type": "pd"})
    assert response["outputs"][0]["data"] == ['[["a", "\\u00e9", 1, NaN], [null, "b", "b", 2.0]]']


@pytest.mark.parametrize("rows", [["abcd", ""], [["M"], ["F"]], [[1, 2.5]], [[2**53 + 1, 10]]])
def test_an_np_array_of_bytes_arrives_with_its_elements_whole(server, rows):
    sent = tensor("x", rows, "np", shape=np.shape(rows))
    assert reply(do(server, "array", sent)) == rows


@pytest.mark.parametrize(
    ("sent", "expected"),
    [([b"ab", b""], [["ab"], [""]]), ([b"\xff", b"a"], [[b"\xff"], ["a"]])],
)
def test_a_text_does_not_depend_on_the_others_of_its_batch(server, sent, expected):
    def ask(element):
        (answer,) = server.infer("words", {"x": np.array([[element]], object)}).values()
        return answer.item().decode()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(ask, sent)) == [repr(row) for row in expected]


def test_an_outputs_values_are_never_changed_to_fit_its_type(server):
    def fill(datatype, data):
        parameters = {"datatype": datatype, "data": json.dumps(data)}
        return do(server, "fill", parameters=parameters)["outputs"][0]["data"]

    assert fill("BYTES", ["a", None, 2]) == ["a", None, 2]
    assert fill("INT8", [1.0, -2]) == [1, -2]
    with pytest.raises(Refusal, match=r"INT64, which cannot hold the model's 0\.75") as refused:
        fill("INT64", [0.75])
    assert refused.value.status == 500


def test_tensors_and_parameters_come_back_as_the_model_gives_them(server):
    inputs = [
        tensor("x", ["é"], "str"),
        tensor("x", [2**64 - 1, 0], "np", "UINT64", [1, 2]),
        tensor("flag", [True], datatype="BOOL"),
    ]
    response = do(server, "echo", *inputs)
    assert response["outputs"] == inputs
    assert response["parameters"] == {"score": 0.5, "nested": '{"a": 1}'}


@pytest.mark.parametrize(
    ("what", "status", "why"),
    [
        ("refuse", 400, "not like that"),
        ("crash", 500, "model 'many' failed: ZeroDivisionError"),
        ("misshape", 500, r"output 'y' is not FP32 of shape \[3\]"),
        ("forget", 500, "predict must return an InferenceResponse, not NoneType"),
    ],
)
def test_a_failure_says_why(server, what, status, why):
    with pytest.raises(Refusal, match=why) as refused:
        do(server, what)
    assert refused.value.status == status


def roots(server, *requests):
    def ask(rows):
        try:
            x = tensor("x", rows, datatype="FP32", shape=[len(rows), 1])
            return np.reshape(infer(server, "roots", x)["outputs"][0]["data"], (-1, 2)).tolist()
        except Refusal as refused:
            return str(refused)

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(ask, requests))


def test_a_batch_is_one_call_whose_rows_go_back_to_their_requests(server):
    assert roots(server, [4], [9, 16], [25]) == [[[2, 4]], [[3, 4], [4, 4]], [[5, 4]]]


def test_a_bad_request_of_a_batch_fails_alone(server):
    assert roots(server, [4], [-1], [25]) == [[[2, 1]], "negative", [[5, 1]]]


def test_no_rows_give_the_settings_outputs_with_none(server):
    assert roots(server, [], [], []) == [[], [], []]


def test_an_implementation_that_is_not_there_is_named(tmp_path):
    write(tmp_path, "lost", "", implementation="model.Lost")
    assert "cannot import the implementation 'model.Lost'" in refusal(tmp_path)


def test_a_tensors_parameter_that_is_no_scalar_arrives_as_its_json_text(server):
    sent = tensor("x", ["a"]) | {"parameters": {"units": ["m", "s"]}}
    assert do(server, "echo", sent)["outputs"][0]["parameters"] == {"units": '["m", "s"]'}
