"""Measures a hop between CuPy steps, and the gather kernel, against their targets for an H100.

It needs a GPU with 8 GB free, and CuPy. A wrong result is an error, and a missed target is not.
"""

from __future__ import annotations

import argparse
import itertools
import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from http.client import HTTPConnection
from pathlib import Path

import cupy
import numpy as np
from servers import Server, serving
from workloads import TENSORS, write_chains, write_model

from pyruntime import _worker

_HOP_TARGET_US = 100
_HOP_SPREAD_TARGET = 1.1  # what "the same" allows between the smallest tensor and the largest
_GATHER_TARGET = 0.8

# Each step reads its input and writes a new output of `size` floats, but touches only the first of
# each, so that a hop includes a launch and a wait, and no time for arithmetic.
_STEP = """
import cupy
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        tensor = pb_utils.get_input_tensor_by_name(request, "X")
        x = cupy.asarray(tensor.as_numpy() if tensor.is_cpu() else tensor)
        y = cupy.empty({size}, cupy.float32)
        cupy.add(x[:1], 1, out=y[:1])
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)])]
"""
_ON_GPU = """
instance_group { kind: KIND_GPU gpus: [0] }
parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }
"""
_MIDDLE = ("second", "third", "fourth")
_CHAINS = {"short": ("first", "last"), "long": ("first", *_MIDDLE, "last")}


def write_repository(root: Path) -> Path:
    """A request is a number to count up from, and how many floats to pass between steps."""
    sizes = {"first": "int(tensor.as_numpy()[1])", "last": "1"} | dict.fromkeys(_MIDDLE, "len(x)")
    for name, size in sizes.items():
        write_model(root, name, TENSORS + _ON_GPU, _STEP.format(size=size))
    write_chains(root, _CHAINS, TENSORS)
    return root


def chain_us(connection: HTTPConnection, chain: str, byte_count: int) -> float:
    tensor = {"name": "X", "datatype": "FP32", "shape": [2], "data": [0, byte_count // 4]}
    body = json.dumps({"inputs": [tensor]}).encode()
    began = time.perf_counter()
    connection.request("POST", f"/v2/models/{chain}/infer", body)
    reply = connection.getresponse().read()
    took = time.perf_counter() - began
    if [one["data"] for one in json.loads(reply).get("outputs", ())] != [[len(_CHAINS[chain])]]:
        sys.exit(f"the {chain} chain answered {reply!r}")
    return took * 1e6


def copied_bytes(server: Server) -> float:
    """Into or out of the middle steps."""
    pattern = rf'^pyruntime_copied_bytes_total{{model="(?:{"|".join(_MIDDLE)})".* (\S+)$'
    counts = re.findall(pattern, server.get("/metrics", "metrics").decode(), re.MULTILINE)
    assert len(counts) == len(_MIDDLE)
    return sum(map(float, counts))


def measure_hops(largest: int, rounds: int) -> None:
    """A hop is what each further step adds to a chain, so the client's own time drops out."""
    pool = f"--cuda-memory-pool-byte-size=0:{max(16 * largest, 1 << 28)}"
    with serving(write_repository, pool) as server:
        connection = HTTPConnection("127.0.0.1", server.ports["http"], timeout=60)
        hops = []
        for size in (1 << 10, largest):
            # The chains take turns, so that drift hits both. The first half only warms up.
            pairs = [
                [chain_us(connection, chain, size) for chain in _CHAINS] for _ in range(2 * rounds)
            ]
            short, long = map(statistics.median, zip(*pairs[rounds:], strict=True))
            hops.append(hop := (long - short) / len(_MIDDLE))
            report(f"A hop of {size:,} bytes", f"{hop:.0f} µs", hop < _HOP_TARGET_US)
        spread = hops[1] / hops[0]
        report("The large hop over the small", f"{spread:.2f}x", spread < _HOP_SPREAD_TARGET)
        copied = copied_bytes(server)
        report("Bytes copied in hops", f"{copied:,.0f}", copied == 0)


def median_s(work: Callable[[], None], rounds: int) -> float:
    times = []
    for _ in range(3 + rounds):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times[3:])


def measure_gather(title: str, sizes: list[int], rounds: int) -> None:
    """Both are timed on the host, from the call until the GPU has finished."""
    total = sum(sizes)
    data = np.random.default_rng(0).integers(0, 256, total, np.uint8)
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    parts = [_worker.to_device(data[start:end], 0) for start, end in ends]
    source, into = _worker.to_device(data, 0), _worker.to_device(~data, 0)

    def copy() -> None:
        runtime = cupy.cuda.runtime
        runtime.memcpy(into.address, source.address, total, runtime.memcpyDeviceToDevice)
        _worker.synchronize(0)

    gather_s = median_s(lambda: _worker.gather(parts, into), rounds)
    if not np.array_equal(_worker.to_host(into), data):
        sys.exit(f"{title}: the gathered bytes are wrong")
    share = median_s(copy, rounds) / gather_s
    figure = f"{2 * total / gather_s / 1e9:,.0f} GB/s, {share:.0%} of one copy's"
    report(title, figure, share >= _GATHER_TARGET)


def report(title: str, figure: str, is_met: bool) -> None:
    print(title, figure, "met" if is_met else "missed", sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("hops", "gather"))
    parser.add_argument("--megabytes", type=int, default=256, help="of the largest tensor")
    parser.add_argument("--rounds", type=int, default=300)
    options = parser.parse_args()
    largest = options.megabytes << 20

    print("GPU:", cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    print("measure | figure | target")
    if options.only != "gather":
        measure_hops(largest, options.rounds)
    if options.only != "hops":
        for count, odd in ((8, 0), (64, 0), (64, 4), (64, 1)):
            size = largest // count + odd
            measure_gather(f"Gathering {count} of {size:,} bytes", [size] * count, options.rounds)


if __name__ == "__main__":
    main()
