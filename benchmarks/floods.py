"""Measures how health checks, a quiet client and memory fare while other clients misbehave.

The flooded model takes 100 ms for each request. Its flood is of 8 MB requests, at up to 16 times
that rate, from another process, on loopback.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
import time
from pathlib import Path

import grpc
from abuse import ABUSES, write_models
from servers import MIB, Server, allow_more_files, serving
from workloads import INFER_PATH, infer_request

_HEALTH_BOUND_MS = 100
_GROWTH_BOUND = 1.25  # times --max-waiting-bytes
_TRIMMED_S = 7  # until freed memory is back with the system


def _probe(server: Server, model: str, seconds: float, at_rest: int) -> dict[str, float]:
    """Each health check has a new connection, as Kubernetes' do."""
    quiet = infer_request(model, range(16)).SerializeToString()
    unlimited = [("grpc.max_receive_message_length", -1)]
    health_ms, quiet_ms, failures, waiting, memory = [], [], 0, 0.0, 0
    with grpc.insecure_channel(f"127.0.0.1:{server.ports['grpc']}", unlimited) as channel:
        infer = channel.unary_unary(INFER_PATH)
        ends = time.monotonic() + seconds
        while (began := time.monotonic()) < ends:
            server.get("/v2/health/ready")
            health_ms.append(((middle := time.monotonic()) - began) * 1000)
            try:
                infer(quiet, timeout=5)
            except grpc.RpcError:
                failures += 1
            quiet_ms.append((time.monotonic() - middle) * 1000)
            if len(health_ms) % 4 == 0:
                waiting = max(waiting, server.metric("pyruntime_waiting_bytes"))
                memory = max(memory, server.footprint())
            time.sleep(0.02)
    return {
        "worst_health_ms": max(health_ms),
        "worst_quiet_ms": max(quiet_ms),
        "quiet_failures": failures,
        "peak_waiting_mib": waiting / MIB,
        "growth_mib": (memory - at_rest) / MIB,
    }


def _measure(server: Server, title: str, seconds: float, at_rest: int) -> dict[str, float]:
    refusals = "pyruntime_overload_refusals_total"
    before = server.metric(refusals)
    spawn = multiprocessing.get_context("spawn")
    has_begun = spawn.Event()
    abuser = spawn.Process(target=ABUSES[title].run, args=(server.ports, has_begun), daemon=True)
    abuser.start()
    try:
        has_begun.wait(60)
        figures = _probe(server, ABUSES[title].quiet_model, seconds, at_rest)
        if not abuser.is_alive():
            sys.exit(f"the clients of {title!r} failed")
    finally:
        abuser.kill()
        abuser.join()
    ends = time.monotonic() + 30  # the kernel goes on sending what the killed clients wrote
    while (left := server.metric("pyruntime_waiting_bytes")) and time.monotonic() < ends:
        time.sleep(0.1)
    time.sleep(_TRIMMED_S)
    return figures | {"refused": server.metric(refusals) - before, "bytes_left": left}


def _holds(figures: dict[str, float], limit_mib: float) -> bool:
    is_prompt = figures["worst_health_ms"] <= _HEALTH_BOUND_MS
    is_bounded = figures["growth_mib"] <= _GROWTH_BOUND * limit_mib
    return is_prompt and is_bounded and figures["quiet_failures"] == figures["bytes_left"] == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="of each case")
    parser.add_argument("--only", default="", metavar="TEXT", help="cases whose titles have it")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("flags", nargs="*", help="for the server, after --")
    options = parser.parse_args()
    allow_more_files()
    results = {}
    with serving(write_models, *options.flags) as server:
        limit = server.metric("pyruntime_waiting_limit_bytes") / MIB
        print(
            f"case | slowest health (bound: {_HEALTH_BOUND_MS} ms) | slowest quiet request",
            f"quiet failures (bound: 0) | waiting (limit: {limit:.0f} MiB)",
            f"growth in memory (bound: {_GROWTH_BOUND * limit:.0f} MiB) | refused",
            "bytes left (bound: 0)",
            sep=" | ",
        )
        at_rest = server.footprint()
        for title in (one for one in ABUSES if options.only in one):
            results[title] = _measure(server, title, options.seconds, at_rest)
            row = "{:.0f} ms | {:.0f} ms | {} | {:.0f} MiB | {:.0f} MiB | {:.0f} | {:.0f}"
            print(title, row.format(*results[title].values()), sep=" | ", flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))
    sys.exit(not all(_holds(figures, limit) for figures in results.values()))


if __name__ == "__main__":
    main()
