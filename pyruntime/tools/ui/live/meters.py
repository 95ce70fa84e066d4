"""Turns the core's counters, which only rise, into rates and means over the last few seconds."""

import time
from collections import deque
from typing import NamedTuple

from msgspec import Struct

from pyruntime._core import GraphScheduler, NodeStatistics, Statistics
from pyruntime.repository import diagrams
from pyruntime.repository.loaded_version import LoadedVersion

WINDOW_S = 10.0
_MIN_INTERVAL_S = 0.25  # between the readings that are kept, however many pages poll


class Traffic(Struct):
    """Of a model, or of one step of a graph. None is a figure that no request has given yet."""

    rate: float | None  # requests that end, in a second
    errors: int  # within the window
    total_errors: int
    p50_ms: float | None
    p99_ms: float | None
    last_error: str
    inside: float  # the mean number of requests that it holds, which is its rate times their time
    calls: int  # that were open at some time in the window
    open_calls: int
    stalled_s: float  # for how long calls have been open with none of them ending


class WorkerLoad(Struct):
    """Of a model's workers, whoever calls them."""

    queue_ms: float | None
    compute_ms: float | None
    batch: float | None
    busy: float | None  # the share of their time that they spend on batches
    waiting: int
    instances: int  # that it is meant to have
    running: int  # those of them that have a worker


class _Counts(NamedTuple):
    seconds: float
    successes: float
    failures: float
    errors: float
    ns: float
    queue_ns: float = 0
    compute_ns: float = 0
    rows: float = 0
    executions: float = 0
    busy_ns: float = 0
    worker_s: float = 0  # the time for which its workers have been up, summed over them

    @property
    def ended(self) -> float:
        return self.successes + self.failures


class _Meter:
    def __init__(self, statistics: Statistics | NodeStatistics) -> None:
        self._statistics = statistics
        self.latency = statistics.success
        self.latency.keep_quantiles(True)
        self._readings: deque[_Counts] = deque()
        self._now = self._change = _Counts(0, 0, 0, 0, 0)
        self._open_calls = 0
        self._progressed_at = 0.0  # the last reading that did not find the same calls still open

    def _record(self, now: _Counts, open_calls: int) -> None:
        if not self._open_calls or now.ended != self._now.ended:
            self._progressed_at = now.seconds
        self._open_calls = open_calls
        readings = self._readings
        if not readings or now.seconds - readings[-1].seconds >= _MIN_INTERVAL_S:
            readings.append(now)
        while len(readings) > 1 and now.seconds - readings[1].seconds >= WINDOW_S:
            readings.popleft()
        self._now = now
        self._change = _Counts(*(new - old for new, old in zip(now, readings[0], strict=True)))

    def traffic(self) -> Traffic:
        change, open_calls = self._change, self._open_calls
        stalled_s = self._now.seconds - self._progressed_at
        inside = _ratio(change.ns / 1e9, change.seconds) or 0
        # A request's time is counted when it ends, so a step that hangs would seem idle.
        if stalled_s >= _MIN_INTERVAL_S or not change.ended:
            inside = max(inside, open_calls)
        p50, p99 = (self.latency.quantile_ns(fraction) for fraction in (0.5, 0.99))
        return Traffic(
            rate=_ratio(change.ended, change.seconds),
            errors=int(change.errors),
            total_errors=int(self._now.errors),
            p50_ms=None if p50 is None else p50 / 1e6,
            p99_ms=None if p99 is None else p99 / 1e6,
            last_error=self._statistics.last_error,
            inside=inside,
            calls=int(change.ended) + open_calls,
            open_calls=open_calls,
            stalled_s=stalled_s,
        )


class ModelMeter(_Meter):
    """It does not hold its version, which would keep the temporary files of a replaced one."""

    def __init__(self, version: LoadedVersion) -> None:
        super().__init__(version.model.statistics)
        self.steps: dict[int, StepMeter] = {}  # by node index in the IR
        if version.graph and isinstance(version.model, GraphScheduler):
            indexes = diagrams.step_indices(version.graph)
            self.steps = {index: StepMeter(version.model, index) for index in indexes}

    def read(self, version: LoadedVersion) -> None:
        for step in self.steps.values():
            step.read()
        counts = version.model.statistics
        phases = ("compute_input", "compute_infer", "compute_output")
        now = time.monotonic()
        self._record(
            _Counts(
                now,
                counts.success.count,
                counts.fail.count,
                counts.fail.count,
                counts.success.ns + counts.fail.ns,
                counts.queue.ns,
                sum(getattr(counts, phase).ns for phase in phases),
                counts.inference_count,
                counts.execution_count,
                sum(getattr(one, phase).ns for one in counts.batches.values() for phase in phases),
                self._now.worker_s + (now - self._now.seconds) * version.health.running,
            ),
            version.model.open_calls,
        )

    def work(self, version: LoadedVersion) -> WorkerLoad | None:
        """A graph has no workers of its own."""
        if version.graph:
            return None
        change, health = self._change, version.health
        busy = _ratio(change.busy_ns / 1e9, change.worker_s)
        return WorkerLoad(
            queue_ms=_ratio(change.queue_ns / 1e6, change.successes),
            compute_ms=_ratio(change.compute_ns / 1e6, change.successes),
            batch=_ratio(change.rows, change.executions),
            busy=busy and min(busy, 1.0),  # a batch may have begun before the window did
            waiting=version.model.waiting,
            instances=health.instances,
            running=health.running,
        )


class StepMeter(_Meter):
    def __init__(self, scheduler: GraphScheduler, node: int) -> None:
        self._scheduler, self._node = scheduler, node
        self._counts = scheduler.node_statistics(node)
        super().__init__(self._counts)

    def read(self) -> None:
        success, failure = self._counts.success, self._counts.failure
        errors = failure.count - self._counts.cancels  # as when another step has failed
        ns = success.ns + failure.ns
        counts = _Counts(time.monotonic(), success.count, failure.count, errors, ns)
        self._record(counts, self._scheduler.open_calls_of(self._node))


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
