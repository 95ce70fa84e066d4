"""The floor: the pipelines' code in plain processes, with no server, network or JSON."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

from real.load import Load, Timings
from real.pipelines.base import Pipeline, Tensors

# For the floor and the rivals. ONNX Runtime gets their cores, and other thread pools would compete.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
_Work = dict[str, tuple[Path, list[Tensors]]]  # each pipeline's files and requests


class Floor(contextlib.ExitStack):
    """Processes that each take the next request as soon as they are free and it is due."""

    def __init__(self, work: _Work, processes: int, threads: int) -> None:
        super().__init__()
        context = multiprocessing.get_context("spawn")
        self._next = context.Value("q", 0)
        self._pipes = []
        before = os.environ.copy()
        os.environ.update(ENVIRONMENT)  # NumPy reads it before any code of ours runs there
        for _ in range(processes):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._next, threads))
            process.start()
            theirs.close()
            self.callback(process.join)
            self.callback(process.kill)
            self._pipes.append(ours)
        os.environ.clear()
        os.environ.update(before)
        for pipe in self._pipes:
            pipe.send(work)
        # Each pipeline's answers. Working them out also warms the processes up.
        self.answers: dict[str, list[Tensors]] = [one.recv() for one in self._pipes].pop()

    def run(self, pipeline: Pipeline, load: Load) -> Timings:
        self._next.value = 0
        start = time.perf_counter()
        for pipe in self._pipes:
            pipe.send((pipeline.name, load, start))
        done = sorted(itertools.chain.from_iterable([pipe.recv() for pipe in self._pipes]))
        latencies = [ended - began for _, began, ended in done]
        return Timings(latencies, max(ended for _, _, ended in done) - start)


def _serve(pipe: Connection, following: Synchronized[int], threads: int) -> None:
    from real.pipelines import PIPELINES
    from real.pipelines.base import Runner

    work: _Work = pipe.recv()
    runners = {name: Runner(PIPELINES[name], files, threads) for name, (files, _) in work.items()}
    pipe.send({name: list(map(runners[name].run, work[name][1])) for name in work})
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            name, load, start = pipe.recv()
            run, requests, done = runners[name].run, work[name][1], []
            while (number := _take(following, requests, load, start)) is not None:
                began = time.perf_counter()
                if load.arrivals:
                    now, began = began, start + load.arrivals[number]
                    time.sleep(max(began - now, 0))
                run(requests[number % len(requests)])
                done.append((number, began, time.perf_counter()))
            pipe.send(done)


def _take(
    following: Synchronized[int], requests: Sequence[Tensors], load: Load, start: float
) -> int | None:
    with following.get_lock():
        number = following.value
        if load.arrivals:
            if number == len(load.arrivals):
                return None
        elif number and not number % len(requests) and time.perf_counter() > start + load.seconds:
            return None
        following.value = number + 1
        return number
