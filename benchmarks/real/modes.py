"""The ways to measure a pipeline, each on a running server with the floor beside it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from real.contenders import CORES, Running, Work
from real.floor import Floor
from real.load import Load, Timings, poisson
from real.pipelines.mixed import BULK_RATE, SMALL_RATE

_Run = Callable[[Load], Timings]
# The Poisson rates to choose from, as percentages of the saturated rate.
_PERCENTAGES = (10, 20, 30, 40, *range(50, 101, 5))
_SPINNING_S = 0.1  # longer than the floor's ONNX Runtime threads keep a core after a run
_CONNECTIONS = 64  # for arrivals. If all are busy, a request waits, and that counts.


@dataclass(frozen=True)
class Measured:
    value: float
    base: float  # what it is compared with: the floor's, or for mixed, its own without bulk


@dataclass(frozen=True)
class Modes:
    alone: Floor  # one process on all cores
    per_core: Floor
    seconds: float  # the unit of every duration

    def latency(self, server: Running, work: Work, rounds: int) -> Measured:
        """Seconds for a request, one at a time: the mean of each input's median."""
        load, count = Load(1, self.seconds / 2), len(work.requests)
        server.run(work, load)  # warms up
        served, plain = [], []
        for _ in range(rounds):
            with server.paused():
                plain += self.alone.run(work.pipeline, load).latencies
                time.sleep(_SPINNING_S)
            served += server.run(work, load).latencies
        medians = np.median(np.reshape(served, (-1, count)), axis=0)
        floors = np.median(np.reshape(plain, (-1, count)), axis=0)
        return Measured(float(medians.mean()), float(floors.mean()))

    def saturated(self, server: Running, work: Work, rounds: int) -> Measured:
        """Requests a second."""
        in_flight = work.pipeline.in_flight * CORES
        server.run(work, Load(in_flight, self.seconds / 2))  # warms up
        served, plain = [], []
        for _ in range(rounds):
            with server.paused():
                plain.append(self.floor_rate(work))
            served.append(server.run(work, Load(in_flight, self.seconds)).rate)
        return Measured(statistics.median(served), statistics.median(plain))

    def floor_rate(self, work: Work) -> float:
        return self.per_core.run(work.pipeline, Load(CORES, self.seconds * 0.75)).rate

    def highest_rate(self, run: _Run, work: Work, saturated: float, above: float = 0) -> float:
        """The highest Poisson rate that holds the target. 0 if none that is above `above` does."""
        seconds = self.seconds * (2 if saturated > 1000 else 4)

        def holds(rate: float) -> bool:
            timings = run(Load(_CONNECTIONS, arrivals=poisson(rate, seconds)))
            return _p99(timings.latencies) <= work.pipeline.p99_target_s

        rates = [rate for one in _PERCENTAGES if (rate := saturated * one / 100) > above]
        best, middle = 0.0, 0 if above else len(rates) // 2  # one trial may show that it is no gain
        while rates:
            if holds(rates[middle]):
                best, rates = rates[middle], rates[middle + 1 :]
            else:
                rates = rates[:middle]
            middle = len(rates) // 2
        return best

    def mixed(self, server: Running, small: Work, bulk: Sequence[Work]) -> Measured:
        """The p99 of small requests beside the bulk, in seconds."""
        replies: list[tuple[Work, list[bytes]]] = []  # checked last, since that takes the GIL

        def send(work: Work, load: Load) -> Timings:
            timings, received = server.send(work, load)
            replies.append((work, received))
            return timings

        for work in small, *bulk:
            server.run(work, Load(2 * CORES, self.seconds / 4))  # warms up
        measured = self._beside(partial(send, small), [partial(send, one) for one in bulk])
        for work, received in replies:
            server.check(work, received)
        return measured

    def mixed_floor(self, small: Work, bulk: Sequence[Work]) -> Measured:
        def summarize(load: Load) -> Timings:
            return self.alone.run(bulk[0].pipeline, load)  # with no JSON, the rest is no work

        return self._beside(partial(self.per_core.run, small.pipeline), [summarize])

    def _beside(self, small: _Run, bulk: Sequence[_Run]) -> Measured:
        seconds, alone, beside = self.seconds * 3, [], []
        count = max(round(BULK_RATE * seconds), 1)
        for seed in range(2):
            load = Load(_CONNECTIONS // 4, arrivals=poisson(SMALL_RATE, seconds, seed))
            alone += small(load).latencies
            with ThreadPoolExecutor() as threads:
                senders = [
                    threads.submit(run, Load(2, arrivals=_evenly(count, (i + 0.5) / len(bulk))))
                    for i, run in enumerate(bulk)
                ]
                beside += small(load).latencies
                for one in senders:
                    one.result()
        return Measured(_p99(beside), _p99(alone))


def _evenly(count: int, phase: float) -> list[float]:
    return [(i + phase) / BULK_RATE for i in range(count)]


def _p99(latencies: Sequence[float]) -> float:
    return float(np.percentile(latencies, 99))
