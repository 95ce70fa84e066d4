"""Models that make one request into many responses or calls, for the scaling benchmark."""

from __future__ import annotations

import json
import sys
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from compare import Figures
from servers import Server
from workloads import TENSORS, write_chains, write_expression, write_model

_DECOUPLED = TENSORS + "model_transaction_policy { decoupled: true }"
_TIMEOUT_S = 120

# Each is asked for a count, and answers with how many responses it has had.
_MODEL = """
import asyncio
import numpy as np
import triton_python_backend_utils as pb_utils

def tensors(name, number):
    return [pb_utils.Tensor(name, np.array([number], np.float32))]

def call(model, number):
    return pb_utils.InferenceRequest(
        model_name=model, inputs=tensors("X", number), requested_output_names=["Y"]
    )

class TritonPythonModel:
    {define} execute(self, requests):
        count = int(requests[0].inputs()[0].as_numpy()[0])
        {body}
"""
_SEND = """sender = requests[0].get_response_sender()
        for _ in range(count):
            sender.send(pb_utils.InferenceResponse(tensors("Y", 1)))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)"""
_ANSWER = """
        return [pb_utils.InferenceResponse(tensors("Y", total))]"""
_READ = "total = sum(len(r.output_tensors()) for r in call({!r}, count).exec(decoupled=True))"
_GATHER = """calls = [call({!r}, 1).async_exec() for _ in range(count)]
        total = sum(len(r.output_tensors()) for r in await asyncio.gather(*calls))"""
# Every instance takes part, and the innermost call is refused, since it could never run.
_RECURSE = """answer = call({!r}, count).exec()
        total = 1 + (0 if answer.has_error() else answer.output_tensors()[0].as_numpy()[0])"""

# By the title of its row, the model to call.
COUNTED = {
    "A step after a stream, of {:,} and {:,} responses": "read_stepped",
    "A stream after a stream, of {:,} and {:,} responses": "read_restreamed",
    "A call, of {:,} and {:,} by `async_exec`": "gather_same",
    "A call of an ensemble, of {:,} and {:,} by `async_exec`": "gather_twice",
}


def write_models(instances: Sequence[int], root: Path) -> Path:
    def write(name: str, body: str, config: str = TENSORS, define: str = "def") -> None:
        write_model(root, name, config, _MODEL.format(define=define, body=body))

    for name in "same", "again":
        write_expression(root, name, "x")
    for name in "source", "relay":
        write(name, _SEND, _DECOUPLED)
    chains = {"stepped": ["source", "same"], "restreamed": ["source", "relay"]}
    write_chains(root, chains | {"twice": ["same", "again"]}, TENSORS)
    for name in chains:
        write(f"read_{name}", _READ.format(name) + _ANSWER)
    for name in "same", "twice":
        write(f"gather_{name}", _GATHER.format(name) + _ANSWER, define="async def")
    for count in instances:
        group = f"instance_group {{ count: {count} kind: KIND_CPU }}"
        write(f"recurse{count}", _RECURSE.format(f"recurse{count}") + _ANSWER, TENSORS + group)
    return root


def cost(server: Server, model: str, count: int, seconds: float) -> Figures:
    """Microseconds for each of the `count` things that a request does."""
    body = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [count]}]}
    url = f"http://127.0.0.1:{server.ports['http']}/v2/models/{model}/infer"
    began, cpu_s, units = time.perf_counter(), server.cpu_s(), 0
    while not units or time.perf_counter() - began < seconds:
        with urllib.request.urlopen(url, json.dumps(body).encode(), _TIMEOUT_S) as reply:
            if json.load(reply)["outputs"][0]["data"] != [count]:
                sys.exit(f"{model} gave a wrong answer")
        units += count
    took = {"time": time.perf_counter() - began, "cpu": server.cpu_s() - cpu_s}
    return {key: value / units * 1e6 for key, value in took.items()}
