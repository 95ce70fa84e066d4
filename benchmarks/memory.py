"""Measures whether memory comes back after a burst, and stays flat over a million requests.

Memory is the proportional set size of the server and its workers together. The small unary
requests come from h2load (Debian's nghttp2-client). All load is on loopback.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from abuse import LARGE, grpc_caller, grpc_channel, http_caller, http_request
from servers import MIB, Server, serving
from workloads import STREAM_PATH, TENSORS, Workload, infer_request, write_model, write_repository

_BOUND_MIB = 50
_GROWTH_BOUND_MIB = 10  # a leak of 12 bytes a request would exceed it
_SETTLING_S = 10
_ROUNDS = 10
_ECHOES = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender, x = request.get_response_sender(), request.inputs()[0].as_numpy()
            for _ in range(2):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", x + 1)]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
_CALLER = """
import triton_python_backend_utils as pb_utils

def call(request, model):
    return pb_utils.InferenceRequest(
        model_name=model, inputs=request.inputs(), requested_output_names=["Y"]
    )

class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse({}.output_tensors()) for one in requests]
"""
_LOADS = (  # and each one's part of the requests
    (Workload("gRPC", "first", in_flight=32), 0.45),
    (Workload("an ensemble", "small", in_flight=32), 0.15),
    (Workload("HTTP", "first", "http", in_flight=32), 0.1),
    (Workload("a model's calls", "caller", in_flight=32), 0.1),
    (Workload("a model's streams", "stream_caller", in_flight=32), 0.1),
)
_STREAMED_PART = 0.1


def _write_models(root: Path) -> Path:
    write_repository(root)
    write_model(root, "echoes", TENSORS + "model_transaction_policy { decoupled: true }", _ECHOES)
    write_model(root, "caller", TENSORS, _CALLER.format("call(one, 'first').exec()"))
    streamed = "list(call(one, 'echoes').exec(decoupled=True))[0]"
    write_model(root, "stream_caller", TENSORS, _CALLER.format(streamed))
    return root


async def _stream(server: Server, floats: int, count: int) -> None:
    message = infer_request("echoes", np.zeros(floats)).SerializeToString()
    async with grpc_channel(server.ports) as channel:
        async for _ in channel.stream_stream(STREAM_PATH)(iter([message] * count)):
            pass


async def _burst(server: Server, floats: int, count: int) -> list[object]:
    """Returns its connections, to be kept open as a client's pool would keep them."""
    channels = [grpc_channel(server.ports) for _ in range(8)]
    callers = []
    for model in ("first", "small", "caller", "stream_caller"):
        message = infer_request(model, np.zeros(floats)).SerializeToString()
        callers += [grpc_caller(channels[n % 8], message) for n in range(count)]
    for is_binary in (True, False):
        request = http_request("first", floats, is_binary)
        callers += [await http_caller(server.ports, request) for _ in range(count)]
    await asyncio.gather(_stream(server, floats, count), *(call() for call in callers))
    return [channels, callers]


async def _after_bursts(server: Server) -> dict[str, float]:
    await _burst(server, 16, 1)
    before = server.footprint()
    held = [await _burst(server, LARGE // 128, 100), await _burst(server, LARGE, 16)]
    peak = server.footprint()
    await asyncio.sleep(_SETTLING_S)
    after, cpu_s = server.footprint(), server.cpu_s()
    await asyncio.sleep(3)
    held.clear()
    return {
        "before_mib": before / MIB,
        "at_end_of_burst_mib": peak / MIB,
        "kept_mib": (after - before) / MIB,
        "idle_cpu_s": server.cpu_s() - cpu_s,
    }


def _round(server: Server, requests: int, body: Path) -> None:
    for work, part in _LOADS:
        count = max(int(requests * part), work.in_flight)
        body.write_bytes(work.body())
        before = server.successes(work.model)
        command = ["h2load", f"--data={body}", f"--requests={count}"]
        command += work.h2load_arguments(server.ports[work.protocol])
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=600)
        if server.successes(work.model) - before < count:
            sys.exit(f"some requests to {work.model} failed")
    asyncio.run(_stream(server, 16, int(requests * _STREAMED_PART)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    with serving(_write_models) as server, tempfile.NamedTemporaryFile() as body:
        burst = asyncio.run(_after_bursts(server))
        before, peak, kept, idle_cpu_s = burst.values()
        print(f"Before a burst: {before:.0f} MiB. At its end: {peak:.0f} MiB.")
        print(f"Kept {_SETTLING_S} s later: {kept:.1f} MiB (bound: {_BOUND_MIB}).")
        print(f"CPU when idle: {idle_cpu_s:.2f} s in 3 s.", flush=True)
        levels = []
        for _ in range(_ROUNDS):
            _round(server, options.requests // _ROUNDS, Path(body.name))
            levels.append(server.footprint() / MIB)
    print(f"After each tenth of {options.requests:,} requests:", *(f"{one:.1f}" for one in levels))
    growth = levels[-1] - levels[0]
    print(f"Growth after the first: {growth:.1f} MiB (bound: {_GROWTH_BOUND_MIB}).")
    if options.json:
        options.json.write_text(json.dumps({"burst": burst, "levels_mib": levels}, indent=2))
    sys.exit(kept > _BOUND_MIB or growth > _GROWTH_BOUND_MIB)


if __name__ == "__main__":
    main()
