"""The models that chaos.py serves, and one checked call to each kind of them."""

import itertools
import json
import random
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import grpc
import numpy as np
from workloads import INFER_PATH, STREAM_PATH, Floats, infer_request, write_chains, write_model

from pyruntime.config.schema import Message, message_class

PATIENCE_S = 30  # a request that takes longer counts as unanswered

_TENSORS = """
max_batch_size: 8
input { name: "X" data_type: TYPE_FP32 dims: [-1] }
output { name: "Y" data_type: TYPE_FP32 dims: [-1] }
"""
_SOURCE = """
import time
import numpy as np
import triton_python_backend_utils as pb_utils

def reply(**arrays):
    return pb_utils.InferenceResponse([pb_utils.Tensor(*named) for named in arrays.items()])

def add(request, x):
    time.sleep(0.001)  # so that most kills find a batch under way
    return reply(Y=x + 1)

def add_in_place(request, x):
    x += 1
    return reply(Y=x)

def call(request, x):
    answer = pb_utils.InferenceRequest(
        model_name="ensemble", inputs=request.inputs(), requested_output_names=["Y"]
    ).exec()
    if answer.has_error():
        return pb_utils.InferenceResponse(error=answer.error())
    return reply(Y=answer.output_tensors()[0].as_numpy() + 1)

def total(request, x):
    y = pb_utils.get_input_tensor_by_name(request, "IN").as_numpy() + x
    return reply(Y=y, OUT=y)

def stream(request, x):
    sender = request.get_response_sender()
    for count in range(5):
        time.sleep(0.001)
        sender.send(reply(Y=x + count))
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

class TritonPythonModel:
    def execute(self, requests):
        inputs = (pb_utils.get_input_tensor_by_name(one, "X").as_numpy() for one in requests)
        responses = list(map({}, requests, inputs))
        return responses if any(responses) else None
"""
_TWO = "instance_group { count: 2 } "
_STATE = """sequence_batching {
  max_sequence_idle_microseconds: 3000000
  state { input_name: "IN" output_name: "OUT" data_type: TYPE_FP32 dims: [16]
          initial_state { name: "zero" data_type: TYPE_FP32 dims: [16] zero_data: true } }
}"""
MODELS = {  # the function that answers, and the rest of the configuration
    "single": ("add", ""),
    "batched": ("add", _TWO + "dynamic_batching { max_queue_delay_microseconds: 500 }"),
    "first": ("add", _TWO),
    "second": ("add_in_place", _TWO),
    "third": ("add", _TWO),
    "caller": ("call", _TWO),
    "stateful": ("total", _TWO + _STATE),
    "streamer": ("stream", _TWO + "model_transaction_policy { decoupled: true }"),
}
STEPS = ["first", "second", "third"]
_SEQUENCE_IDS = itertools.count(1)


class RefusedError(Exception):
    """The server answered with an error."""


def write_repository(root: Path) -> Path:
    for name, (function, config) in MODELS.items():
        write_model(root, name, _TENSORS + config, _SOURCE.format(function))
    write_chains(root, {"ensemble": STEPS, "streamed": ["first", "streamer", "third"]}, _TENSORS)
    return root


class Client:
    """Each call says whether its answer was right, or raises RefusedError or TimeoutError."""

    def __init__(self, channel: grpc.Channel, http_port: int) -> None:
        encode = message_class("ModelInferRequest").SerializeToString
        decode = message_class("ModelInferResponse").FromString
        decode_streamed = message_class("ModelStreamInferResponse").FromString
        self._unary = channel.unary_unary(INFER_PATH, encode, decode)
        self._stream = channel.stream_stream(STREAM_PATH, encode, decode_streamed)
        self._origin = f"http://127.0.0.1:{http_port}"

    def calls(self) -> dict[str, Callable[[], bool]]:
        return {
            "one model": partial(self._add, "single", 1),
            "batches": partial(self._add, "batched", 1),
            "ensemble": partial(self._add, "ensemble", 3),
            "ensemble, 2 MB": partial(self._add, "ensemble", 3, 500_000),
            "InferenceGraph, HTTP": partial(self._add_over_http, "sequence", 3),
            "Pipeline, 100 KB": partial(self._add, "pipeline", 3, 25_000),
            "BLS, 400 KB": partial(self._add, "caller", 4, 100_000),
            "sequences": self._sequence,
            "decoupled": partial(self._count, "streamer", 0, 16),
            "decoupled ensemble, 100 KB": partial(self._count, "streamed", 2, 25_000),
        }

    def _add(self, model: str, amount: int, floats: int = 16) -> bool:
        x = _fresh(floats)
        return np.array_equal(self._infer(infer_request(model, x)), x + amount)

    def _add_over_http(self, model: str, amount: int) -> bool:
        x = _fresh(16)
        tensor = {"name": "X", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}
        body = json.dumps({"inputs": [tensor]}).encode()
        url = f"{self._origin}/v2/models/{model}/infer"
        try:
            with urllib.request.urlopen(url, body, PATIENCE_S) as reply:
                return np.array_equal([json.load(reply)["outputs"][0]["data"]], x + amount)
        except urllib.error.HTTPError as error:
            raise RefusedError(error.read().decode()) from None

    def _sequence(self) -> bool:
        sequence, total = next(_SEQUENCE_IDS), np.zeros((1, 16), np.float32)
        are_right = []
        for index in range(8):
            request = infer_request("stateful", x := _fresh(16))
            request.parameters["sequence_id"].int64_param = sequence
            request.parameters["sequence_start"].bool_param = index == 0
            request.parameters["sequence_end"].bool_param = index == 7
            total += x
            are_right.append(np.array_equal(self._infer(request), total))
        return all(are_right)

    def _count(self, model: str, amount: int, floats: int) -> bool:
        x = _fresh(floats)
        count = 0
        for y in self._responses(infer_request(model, x)):
            if not np.array_equal(y, x + amount + count):
                return False
            count += 1
        return count == 5

    def _infer(self, request: Message) -> Floats:
        try:
            return _output(self._unary(request, timeout=PATIENCE_S))
        except grpc.RpcError as error:
            raise _translated(error) from None

    def _responses(self, request: Message) -> Iterator[Floats]:
        try:
            for one in self._stream(iter([request]), timeout=PATIENCE_S):
                if one.error_message:
                    raise RefusedError(one.error_message)
                yield _output(one.infer_response)
        except grpc.RpcError as error:
            raise _translated(error) from None


def _fresh(floats: int) -> Floats:
    """Numbers that no other request is likely to have, and whose sums are exact."""
    return np.arange(floats, dtype=np.float32)[None] + np.float32(random.randrange(1_000_000))


def _output(response: Message) -> Floats:
    return np.frombuffer(response.raw_output_contents[0], np.float32)[None]


def _translated(error: grpc.RpcError) -> Exception:
    is_late = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    return TimeoutError() if is_late else RefusedError(error.details())
