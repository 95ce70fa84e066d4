"""Measures what the server adds to work on a GPU: hops, clients' GPU memory, and copies.

It needs a GPU with 8 GB free, and CuPy. A wrong result is an error.
"""

import argparse
import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from servers import Server, serving
from workloads import TENSORS, write_chains, write_model

from pyruntime import _worker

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
_ON_GPU_0 = "instance_group { kind: KIND_GPU gpus: [0] }\n"
_GPU_INPUTS = 'parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }'
_MIDDLE = ("second", "third", "fourth")
_CHAINS = {"short": ("first", "last"), "long": ("first", *_MIDDLE, "last")}

# Three of these make a pipeline. A request is one row, which the first step repeats and the last
# averages, so that only the hops carry large tensors.
_NETWORK = """
import torch

class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        seeded = torch.Generator().manual_seed(0)
        self.register_buffer("weights", (torch.randn(4096, 4096, generator=seeded) / 64).half())

    def forward(self, x):
        x = {before}
        for _ in range(8):
            x = torch.tanh(x @ self.weights)
        return {after}
"""
_NETWORKS = {
    "stem": _NETWORK.format(before="x.half().repeat(2048, 256)", after="x"),
    "body": _NETWORK.format(before="x", after="x"),
    "head": _NETWORK.format(before="x", after="x[:, :16].float().mean(0)"),
}


def write_repository(root: Path) -> Path:
    """A request is a number to count up from, and how many floats to pass between steps."""
    sizes = {"first": "int(tensor.as_numpy()[1])", "last": "1"} | dict.fromkeys(_MIDDLE, "len(x)")
    for name, size in sizes.items():
        write_model(root, name, TENSORS + _ON_GPU_0 + _GPU_INPUTS, _STEP.format(size=size))
    write_chains(root, _CHAINS, TENSORS)
    return root


def infer(connection: HTTPConnection, model: str, values: list[float]) -> list[float]:
    tensor = {"name": "X", "datatype": "FP32", "shape": [len(values)], "data": values}
    connection.request("POST", f"/v2/models/{model}/infer", json.dumps({"inputs": [tensor]}))
    reply = json.loads(connection.getresponse().read())
    if "error" in reply:
        sys.exit(f"{model}: {reply['error']}")
    return list(reply["outputs"][0]["data"])


def count_through(connection: HTTPConnection, chain: str, byte_count: int) -> None:
    if (answer := infer(connection, chain, [0, byte_count // 4])) != [len(_CHAINS[chain])]:
        sys.exit(f"the {chain} chain answered {answer}")


def medians_us(rounds: int, *works: Callable[[], object]) -> list[float]:
    """They take turns, so that drift hits all alike. As many rounds again only warm up."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(2 * rounds):
        for work, taken in zip(works, times, strict=True):
            began = time.perf_counter()
            work()
            taken.append(time.perf_counter() - began)
    return [statistics.median(taken[rounds:]) * 1e6 for taken in times]


def copied_bytes(server: Server) -> float:
    """Into or out of the middle steps."""
    pattern = rf'^pyruntime_copied_bytes_total{{model="(?:{"|".join(_MIDDLE)})".* (\S+)$'
    counts = re.findall(pattern, server.get("/metrics", "metrics").decode(), re.MULTILINE)
    assert len(counts) == len(_MIDDLE)
    return sum(map(float, counts))


def measure_hops(largest: int, rounds: int) -> None:
    """A hop is what each further step adds to a chain, so the client's own time drops out."""
    with serving(write_repository) as server:
        connection = HTTPConnection("127.0.0.1", server.ports["http"], timeout=60)
        for size in (1 << 10, largest):
            works = [partial(count_through, connection, chain, size) for chain in _CHAINS]
            short, long = medians_us(rounds, *works)
            report(f"A hop of {size:,} bytes", f"{(long - short) / len(_MIDDLE):.0f} µs")
        report("Bytes copied in hops", f"{copied_bytes(server):,.0f}")


def measure_regions(largest: int, rounds: int) -> None:
    """One step, whose input and output are in the client's CUDA shared memory."""
    import tritonclient.http as triton
    import tritonclient.utils.cuda_shared_memory as regions

    with (
        serving(write_repository) as server,
        triton.InferenceServerClient(f"127.0.0.1:{server.ports['http']}") as client,
    ):
        for size in (1 << 10, largest):
            x, y = triton.InferInput("X", [size // 4], "FP32"), triton.InferRequestedOutput("Y")
            memory = [regions.create_shared_memory_region(name, size, 0) for name in "XY"]
            for tensor, region in zip((x, y), memory, strict=True):
                handle = regions.get_raw_handle(region)
                client.register_cuda_shared_memory(tensor.name(), handle, 0, size)
                tensor.set_shared_memory(tensor.name(), size)
            regions.set_shared_memory_region(memory[0], [np.full(size // 4, 6, np.float32)])
            (took,) = medians_us(rounds, partial(client.infer, "second", [x], outputs=[y]))
            if (answer := regions.get_contents_as_numpy(memory[1], np.float32, [1])[0]) != 7:
                sys.exit(f"the client's memory holds {answer}")
            report(f"A request of {size:,} bytes in CUDA shared memory", f"{took:.0f} µs")
            client.unregister_cuda_shared_memory()
            for region in memory:
                regions.destroy_shared_memory_region(region)


def write_networks(root: Path) -> Path:
    types = {"stem": ("FP32", "FP16"), "body": ("FP16", "FP16"), "head": ("FP16", "FP32")}
    dims = {"FP32": "[-1]", "FP16": "[-1, -1]"}
    for name, source in _NETWORKS.items():
        tensors = [
            f'{side} {{ name: "{tensor}" data_type: TYPE_{kind} dims: {dims[kind]} }}\n'
            for side, tensor, kind in zip(("input", "output"), "XY", types[name], strict=True)
        ]
        write_model(root, name, f'backend: "pytorch" {"".join(tensors)} {_ON_GPU_0}', source)
    write_chains(root, {"networks": list(_NETWORKS)}, TENSORS)
    return root


def measure_pipeline(_largest: int, rounds: int) -> None:
    """Three steps of the pytorch backend, against the same modules in this process."""
    import torch

    if not torch.cuda.is_available():
        report("Three PyTorch steps", "skipped: PyTorch has no GPU")
        return
    defined: list[dict[str, Any]] = [{} for _ in _NETWORKS]
    for source, names in zip(_NETWORKS.values(), defined, strict=True):
        exec(source, names)
    network = torch.nn.Sequential(*(names["Network"]() for names in defined)).cuda()
    row = np.random.default_rng(0).normal(size=16).tolist()

    def here() -> list[float]:
        with torch.inference_mode():
            return list(network(torch.tensor(row).cuda()).tolist())

    with serving(write_networks) as server:
        connection = HTTPConnection("127.0.0.1", server.ports["http"], timeout=60)
        there = partial(infer, connection, "networks", row)
        if not np.allclose(there(), here(), atol=1e-3):
            sys.exit(f"the pipeline answered {there()}, not {here()}")
        (served,), (alone,) = medians_us(rounds, there), medians_us(rounds, here)
    figure = f"{served:.0f} µs, {served / alone:.2f} times one process's {alone:.0f} µs"
    report("Three PyTorch steps", figure)


def measure_copies(largest: int, rounds: int) -> None:
    """Each is timed on the host, from the call until the GPU has finished."""
    for count, odd in ((8, 0), (64, 0), (64, 4), (64, 1)):
        measure_gather(count, largest // count + odd, rounds)
    data = np.random.default_rng(0).integers(0, 256, largest, np.uint8)
    there = _worker.to_device(data, 0)
    works = partial(_worker.gather, [data], there), partial(_worker.to_host, there)
    for title, took in zip(("To", "From"), medians_us(rounds // 10 + 1, *works), strict=True):
        report(f"{title} the GPU, {largest:,} bytes", f"{largest / took / 1e3:.1f} GB/s")


def measure_gather(count: int, size: int, rounds: int) -> None:
    title = f"Gathering {count} of {size:,} bytes"
    data = np.random.default_rng(0).integers(0, 256, count * size, np.uint8)
    parts = [_worker.to_device(part, 0) for part in np.split(data, count)]
    source, into = _worker.to_device(data, 0), _worker.to_device(~data, 0)

    def copy() -> None:
        runtime = cupy.cuda.runtime
        runtime.memcpy(into.address, source.address, data.size, runtime.memcpyDeviceToDevice)
        _worker.synchronize(0)

    (gathered,) = medians_us(rounds, partial(_worker.gather, parts, into))
    if not np.array_equal(_worker.to_host(into), data):
        sys.exit(f"{title}: the gathered bytes are wrong")
    (copied,) = medians_us(rounds, copy)
    report(title, f"{gathered:.0f} µs, where one copy takes {copied:.0f} µs")


def report(title: str, figure: str) -> None:
    print(title, figure, sep=" | ", flush=True)


_PARTS = {
    "hops": measure_hops,
    "regions": measure_regions,
    "pipeline": measure_pipeline,
    "copies": measure_copies,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=_PARTS, nargs="+", default=list(_PARTS))
    parser.add_argument("--megabytes", type=int, default=64, help="of the largest tensor")
    parser.add_argument("--rounds", type=int, default=300)
    options = parser.parse_args()

    print("GPU:", cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    for part in options.only:
        _PARTS[part](options.megabytes << 20, options.rounds)


if __name__ == "__main__":
    main()
