"""Whether cost grows faster than the work."""

from __future__ import annotations

import json
import math
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from compare import Figures, Plan, in_turns, load
from report import Figure, Table
from servers import Server, serving
from workloads import TENSORS, Floats, Workload, write_chains, write_expression, write_model

TITLE = "Scaling"
_HOPS = 8
_ONE = Workload("", "add0", answer=lambda x: x + 1)
_CROWDS = {
    "gRPC connections": replace(_ONE, connections=sys.maxsize),
    "HTTP connections": replace(_ONE, protocol="http"),
    "queued": _ONE,
}
_DECOUPLED = TENSORS + "model_transaction_policy { decoupled: true }"
_TIMEOUT_S = 120

# Models that make one request into many responses or calls. Each is asked for a count, and answers
# with how many responses it has had.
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
_COUNTED = {
    "A step after a stream, of {:,} and {:,} responses": "read_stepped",
    "A stream after a stream, of {:,} and {:,} responses": "read_restreamed",
    "A call, of {:,} and {:,} by `async_exec`": "gather_same",
    "A call of an ensemble, of {:,} and {:,} by `async_exec`": "gather_twice",
}


def scaling(plan: Plan) -> Iterator[Table]:
    """Steps, loaded models, connections, queue depth, tensor size, responses and calls."""
    table = Table(TITLE, "cost")

    def add_row(title: str, small: partial[Figures], large: partial[Figures]) -> None:
        results = in_turns({"small": small, "large": large}, plan.rounds)
        row = table.rows[title] = {}
        for key, name in ("time", "time"), ("cpu", "CPU"):
            row |= {f"{name}, {size}": Figure(one[key], "µs") for size, one in results.items()}
            costs = [one[key] for one in results.values()]  # a hop's is a difference
            row[f"{name} growth"] = Figure.ratio(
                costs[1] / costs[0] if min(costs) > 0 else math.nan
            )

    def cost(server: Server, work: Workload, units: int = 1) -> partial[Figures]:
        return partial(_cost, server, work, plan.seconds, units)

    steps, models, crowds = ((n, n * plan.factor) for n in (3, 10, 100))
    with (
        serving(partial(_write_adders, models[0], ())) as few,
        serving(partial(_write_adders, models[1], steps)) as many,
    ):
        # Both chains are in one server, so that only their lengths differ.
        chains = [cost(many, Workload("", f"steps{n}", answer=partial(_plus, n)), n) for n in steps]
        add_row("A step, of {:,} and of {:,}".format(*steps), *chains)
        title = "A request, with {:,} and {:,} models".format(*models)
        add_row(title, cost(few, _ONE), cost(many, _ONE))
        for noun, work in _CROWDS.items():
            title = "A request, with {:,} and {:,} {}".format(*crowds, noun)
            add_row(title, *(cost(few, replace(work, in_flight=n)) for n in crowds))
    with serving(_write_hops) as server:
        hops = [partial(_hop_cost, server, size, plan.seconds) for size in ("1KB", "64MB")]
        add_row("A hop, of 1 KB and of 64 MB", *hops)
    instances, counts = ((n, n * plan.factor) for n in (3, 1000))
    with serving(partial(_write_counters, instances)) as server:
        each = partial(_counted_cost, server, seconds=plan.seconds)
        for title, model in _COUNTED.items():
            add_row(title.format(*counts), *(partial(each, model, n) for n in counts))
        title = "A model's call to itself, through {:,} and {:,} instances".format(*instances)
        add_row(title, *(partial(each, f"recurse{n}", n) for n in instances))
    yield table


def _plus(number: int, x: Floats) -> Floats:
    return x + number


def _cost(server: Server, work: Workload, seconds: float, units: int = 1) -> Figures:
    """Microseconds for each unit of work. Under load, a request's time is one over the rate."""
    figures = load(server, work, seconds)
    took = figures["p50"] if work.in_flight == 1 else 1e6 / figures["rate"]
    return {"time": took / units, "cpu": figures["cpu"] / units}


def _hop_cost(server: Server, size: str, seconds: float) -> Figures:
    """What further steps add, each of which passes the tensor on."""
    short, long = (
        _cost(server, Workload("", f"{length}{size}", answer=lambda x: x), seconds / 2)
        for length in ("short", "long")
    )
    return {key: (long[key] - short[key]) / _HOPS for key in long}


def _write_adders(count: int, lengths: Sequence[int], root: Path) -> Path:
    names = [f"add{i}" for i in range(count)]
    for name in names:
        write_expression(root, name, "x + 1")
    write_chains(root, {f"steps{n}": names[:n] for n in lengths}, TENSORS)
    return root


def _write_hops(root: Path) -> Path:
    passers = [f"pass{i}" for i in range(_HOPS)]
    for name in passers:
        write_expression(root, name, "x")
    write_expression(root, "narrow", "x[:16].copy()")
    for size, floats in ("1KB", 2**8), ("64MB", 2**24):
        # Filling all of 64 MB would take so long that the hops were lost in its noise.
        widen = f"(y := np.empty({floats}, np.float32), np.copyto(y[:16], x))[0]"
        write_expression(root, size, widen)
        chains = {f"short{size}": [size, "narrow"], f"long{size}": [size, *passers, "narrow"]}
        write_chains(root, chains, TENSORS)
    return root


def _write_counters(instances: Sequence[int], root: Path) -> Path:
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


def _counted_cost(server: Server, model: str, count: int, seconds: float) -> Figures:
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
