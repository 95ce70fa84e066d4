"""Kills workers at random under a mixed load, and checks every answer.

An error is a fair answer if it names a model that lost a worker, and says so. The time to the error
is counted from that model's last kill, and so is the time until it has all its workers again.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import resource
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
from chaos_models import MODELS, PATIENCE_S, STEPS, Client, RefusedError, write_repository
from servers import Server, serving_chain

_CLIENTS_PER_KIND = 2
_SIGNALS = (signal.SIGKILL, signal.SIGSEGV)
_BOUNDS = {
    "wrong_answers": 0,
    "unanswered_requests": 0,
    "unexplained_errors": 0,
    "leaked_bytes": 0,
    "leaked_descriptors": 0,
    "worst_seconds_to_error": 5,
    "worst_seconds_to_serving": 10,
}


class Chaos:
    def __init__(self, server: Server) -> None:
        self.outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by kind of call
        self.to_error = [0.0]
        self.to_serving = [0.0]
        self.is_over = threading.Event()
        self._server = server
        self._lock = threading.Lock()
        self._killed_at: dict[str, float] = {}  # by model
        self._down: dict[str, float] = {}  # the models that lack a worker, and since when
        self._kills: Counter[str] = Counter()

    def call_until_over(self, kind: str, call: Callable[[], bool]) -> None:
        while not self.is_over.is_set():
            try:
                outcome = "right" if call() else "wrong"
            except TimeoutError:
                outcome = "unanswered"
            except RefusedError as error:
                outcome = self._judge(str(error))
            with self._lock:
                self.outcomes[kind][outcome] += 1

    def kill_one(self, choose: random.Random) -> bool:
        """Of a model that has all its workers, so that each kill has a recovery to time."""
        self.note_recoveries()
        workers = [
            (model, child)
            for child in psutil.Process(self._server.pid).children()
            if (model := _model_of(child)) in MODELS and model not in self._down
        ]
        if workers:
            model, worker = choose.choice(workers)
            self._killed_at[model] = self._down[model] = time.monotonic()
            self._kills[model] += 1
            os.kill(worker.pid, choose.choice(_SIGNALS))
        return bool(workers)

    def note_recoveries(self) -> bool:
        """Whether every model has all its workers."""
        for model in list(self._down):
            if self._server.metric("pyruntime_worker_restarts_total", model) >= self._kills[model]:
                self.to_serving.append(time.monotonic() - self._down.pop(model))
        return not self._down

    def _judge(self, message: str) -> str:
        for model, killed_at in list(self._killed_at.items()):
            if f"a worker of model '{model}' was killed by signal" in message:
                self.to_error.append(time.monotonic() - killed_at)
                return "explained"
        if "stateful" in self._killed_at and "its worker died" in message:
            return "explained"  # to the next request of a sequence, whenever that comes
        print("unexplained:", message, file=sys.stderr)
        return "unexplained"


def _model_of(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.NoSuchProcess):
        return str(process.name().partition("_")[0])
    return ""


def _await(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return holds


def _run(server: Server, kills: int, pause_s: float, seed: int) -> dict[str, float]:
    chaos, choose, process = Chaos(server), random.Random(seed), psutil.Process(server.pid)
    descriptors = process.num_fds()
    with grpc.insecure_channel(f"127.0.0.1:{server.ports['grpc']}") as channel:
        calls = list(Client(channel, server.ports["http"]).calls().items()) * _CLIENTS_PER_KIND
        with ThreadPoolExecutor(len(calls)) as threads:
            clients = [threads.submit(chaos.call_until_over, *one) for one in calls]
            try:
                for _ in range(kills):
                    time.sleep(choose.uniform(0, 2 * pause_s))
                    if not _await(lambda: chaos.kill_one(choose), PATIENCE_S):
                        sys.exit("no model got its workers back")
                if not _await(chaos.note_recoveries, PATIENCE_S):
                    chaos.to_serving.append(PATIENCE_S)
            finally:
                chaos.is_over.set()
            for client in clients:
                client.result()

    def leaked() -> tuple[int, int]:
        held = (server.metric(f"pyruntime_{one}_bytes") for one in ("pool_leased", "waiting"))
        return int(sum(held)), process.num_fds() - descriptors

    _await(lambda: max(leaked()) <= 0, 15)  # a sequence that was left open must first time out
    leaked_bytes, leaked_descriptors = leaked()
    for kind, outcomes in chaos.outcomes.items():
        print(f"{kind}:", ", ".join(f"{count} {name}" for name, count in outcomes.items()))
    total = sum(chaos.outcomes.values(), Counter[str]())
    return {
        "kills": kills,
        "right_answers": total["right"],
        "explained_errors": total["explained"],
        "wrong_answers": total["wrong"],
        "unanswered_requests": total["unanswered"],
        "unexplained_errors": total["unexplained"],
        "leaked_bytes": leaked_bytes,
        "leaked_descriptors": max(leaked_descriptors, 0),
        "worst_seconds_to_error": round(max(chaos.to_error), 3),
        "worst_seconds_to_serving": round(max(chaos.to_serving), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--pause", type=float, default=0.4, help="mean seconds between kills")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the workers that segfault write no files
    with serving_chain(write_repository, STEPS) as server:
        figures = _run(server, options.kills, options.pause, options.seed)
    for name, value in figures.items():
        bound = f" (at most {_BOUNDS[name]})" if name in _BOUNDS else ""
        print(f"{name.replace('_', ' ')}: {value}{bound}")
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2))
    sys.exit(any(figures[name] > bound for name, bound in _BOUNDS.items()))


if __name__ == "__main__":
    main()
