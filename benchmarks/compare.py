"""Loads servers with h2load, on loopback, and has contenders take turns."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from report import Figure
from servers import Contestant, Server
from workloads import Workload

Figures = dict[str, float]
_PATIENCE_S = 30


@dataclass(frozen=True)
class Plan:
    """What every part of the suite is given."""

    ours: list[Contestant]  # pyruntime with its default flags, and then any variants
    peers: list[Contestant]
    programs: Path  # the folder of bench_micro
    perf_analyzer: str | None
    rounds: int
    seconds: float  # of each round
    factor: int  # how much larger the large cases of scaling are


def load(server: Server, work: Workload, seconds: float) -> Figures:
    """Requests a second as `rate`. In microseconds: `mean`, `p50`, `p99`, and `cpu` for each."""
    successes = server.successes(work.model)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with _loading(server, work, log, seconds * 2 + _PATIENCE_S):
            time.sleep(seconds / 4)  # warms up
            began, cpu_s = time.time(), server.cpu_s()
            time.sleep(seconds)
            ended, cpu_s = time.time(), server.cpu_s() - cpu_s
        *lines, _unfinished = log.read_text().split("\n")
    sent, statuses, latencies = np.loadtxt(lines, ndmin=2).T
    work.check(server.ports)  # which also waits for the requests that h2load left behind
    # A gRPC error is an HTTP 200 too, and only the server's count tells them apart.
    if server.successes(work.model) - successes < len(sent) or (statuses != 200).any():
        sys.exit(f"some requests to {work.model} failed")
    answered = (sent + latencies) / 1e6
    latencies = latencies[(began <= answered) & (answered < ended)]
    if not (count := len(latencies)):
        if seconds > _PATIENCE_S:
            sys.exit(f"{work.model} has stopped answering")
        return load(server, work, seconds * 2)
    p50, p99 = np.percentile(latencies, [50, 99]).tolist()
    rate, cpu = count / (ended - began), cpu_s / count * 1e6
    return {"rate": rate, "mean": float(latencies.mean()), "p50": p50, "p99": p99, "cpu": cpu}


@contextlib.contextmanager
def _loading(server: Server, work: Workload, log: Path, most_s: float) -> Iterator[None]:
    """h2load runs, and has had an answer. It logs each one's start, status and latency."""
    body = log.with_name("body")
    body.write_bytes(work.body())
    log.touch()
    command = ["h2load", f"--data={body}", f"--log-file={log}", f"--duration={most_s:.0f}"]
    command += work.h2load_arguments(server.ports[work.protocol])
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as h2load:
        try:
            while not log.stat().st_size and h2load.poll() is None:
                time.sleep(0.005)
            yield
            if h2load.poll() is not None:
                sys.exit(f"h2load ended early: {' '.join(command)}")
        finally:
            h2load.terminate()


def in_turns(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, Figures]:
    """The median of each one's figures. They alternate, so that drift hits all alike."""
    runs = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    return {
        name: {key: statistics.median(one[name][key] for one in runs) for key in figures}
        for name, figures in runs[0].items()
    }


def headline(work: Workload, figures: Figures) -> Figure:
    """The median latency, or with many requests in flight, the rate."""
    return Figure(figures["p50"], "µs") if work.in_flight == 1 else Figure(figures["rate"], "/s")


def lead(ours: Figure, theirs: Figure) -> Figure:
    """Above 1 if ours is the better."""
    ratio = ours.value / theirs.value
    return Figure.ratio(ratio if ours.unit == "/s" else 1 / ratio)
