"""Measures goodput: the answers that arrive in time while three times too many requests come.

Each model sleeps for a set time. Its capacity is measured first, with a few requests in flight and
no deadline. Requests then come at random, at three times that rate, each with a gRPC deadline.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import random
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import grpc
from servers import serving_chain
from workloads import INFER_PATH, infer_request, write_chains, write_model

Infer = Callable[..., Awaitable[object]]  # sends one request, and may be given a `timeout`

_OVERLOAD = 3
_BOUND = 0.9
_IN_FLIGHT = 32
_TENSORS = """
max_batch_size: 8
input { name: "X" data_type: TYPE_FP32 dims: [16] }
output { name: "Y" data_type: TYPE_FP32 dims: [16] }
"""
_SLEEPER = """
import random, time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        time.sleep({})
        inputs = (one.inputs()[0].as_numpy() for one in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)]) for x in inputs]
"""
_MODELS = {  # the seconds of one execution, and the rest of the configuration
    "steady": ("0.01", ""),
    "uneven": ("random.uniform(0.002, 0.018)", ""),
    "batched": ("0.04", "dynamic_batching {}"),
    "before": ("0.001", ""),
    "after": ("0.04", "instance_group { count: 6 }"),
}
_STEPS = ["before", "steady", "after"]
_CASES = (  # the title, the model, and the deadline in seconds
    ("One model, 10 ms, 100 ms deadline", "steady", 0.1),
    ("One model, 10 ms, 30 ms deadline", "steady", 0.03),
    ("One model, 2 to 18 ms, 100 ms deadline", "uneven", 0.1),
    ("Batches of 8, 40 ms, 200 ms deadline", "batched", 0.2),
    ("Ensemble, 1 + 10 + 40 ms, 150 ms deadline", "ensemble", 0.15),
    ("InferenceGraph, likewise", "sequence", 0.15),
    ("Pipeline, likewise", "pipeline", 0.15),
)


def _write_models(root: Path) -> Path:
    for name, (seconds, config) in _MODELS.items():
        write_model(root, name, _TENSORS + config, _SLEEPER.format(seconds))
    write_chains(root, {"ensemble": _STEPS}, _TENSORS)
    return root


def _rate(arrivals: list[float], began: float, seconds: float) -> float:
    """Per second, once the queues have filled, and before they drain."""
    settled = began + seconds / 4
    return sum(settled <= one < began + seconds for one in arrivals) / (seconds * 3 / 4)


async def _capacity(infer: Infer, seconds: float) -> float:
    arrivals = []
    began = time.monotonic()

    async def client() -> None:
        while time.monotonic() < began + seconds:
            await infer()
            arrivals.append(time.monotonic())

    await asyncio.gather(*(client() for _ in range(_IN_FLIGHT)))
    return _rate(arrivals, began, seconds)


async def _goodput(infer: Infer, rate: float, deadline_s: float, seconds: float) -> float:
    arrivals = []

    async def ask() -> None:
        sent = time.monotonic()
        try:
            await infer(timeout=deadline_s)
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
        else:
            if (now := time.monotonic()) <= sent + deadline_s:
                arrivals.append(now)

    gaps = random.Random(0)
    calls = []
    began = due = time.monotonic()
    while (due := due + gaps.expovariate(rate)) < began + seconds:
        await asyncio.sleep(due - time.monotonic())
        calls.append(asyncio.create_task(ask()))
    await asyncio.gather(*calls)
    return _rate(arrivals, began, seconds)


async def _measure(port: int, seconds: float) -> dict[str, dict[str, float]]:
    figures = {}
    print(f"workload | capacity | in time at {_OVERLOAD}x | share (at least {_BOUND:.0%})")
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        for title, model, deadline_s in _CASES:
            body = infer_request(model, [[0] * 16]).SerializeToString()
            infer = partial(channel.unary_unary(INFER_PATH), body)
            capacity = await _capacity(infer, seconds)
            goodput = await _goodput(infer, _OVERLOAD * capacity, deadline_s, seconds)
            share = goodput / capacity
            figures[title] = {"capacity_per_s": capacity, "goodput_per_s": goodput, "share": share}
            print(f"{title} | {capacity:.0f}/s | {goodput:.0f}/s | {share:.0%}", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="of each measurement")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()

    with serving_chain(_write_models, _STEPS) as server:
        figures = asyncio.run(_measure(server.ports["grpc"], options.seconds))
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2))
    sys.exit(any(one["share"] < _BOUND for one in figures.values()))


if __name__ == "__main__":
    main()
