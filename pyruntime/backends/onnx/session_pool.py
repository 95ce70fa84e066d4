"""An ONNX model's sessions on the CPU. Each run takes the one that suits the server's load.

A session's threads are fixed when it opens. So there is a single-threaded one for a busy server,
one with a thread for each core, and another such whose threads spin, for a request that has the
server to itself. The last two open when they are first needed.

They share their weights. ONNX Runtime writes the optimized model, with its weights packed for this
CPU, to a temporary folder, and every session maps that file.
"""

from __future__ import annotations

import contextlib
import logging
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import onnxruntime

from pyruntime._worker import core_share
from pyruntime.common.cgroups import usable_cores

log = logging.getLogger(__name__)

_MODEL, _WEIGHTS = "optimized.onnx", "optimized.weights"
# A larger model is slow to write out, and its operators are long enough for one session to do well.
_MOST_BYTES = 1 << 30
_ROOM = 4  # the free space to ask for, as a multiple of the model's size
# More threads are only worth starting for a model with this many weights, or runs this long.
_LARGE_WEIGHTS_BYTES = 1 << 20
_LONG_RUN_S = 200e-6
_LONG_RUNS_IN_A_ROW = 3  # a first run is slow, and any may be interrupted
# Spinning is several times slower if other processes want the cores, which the server cannot see.
# A run is calm if its thread had a core for this share of the time.
_CALM_SHARE = 0.8
_CALM_RUNS_TO_SPIN = 8

_Result = TypeVar("_Result")
_seeding = threading.Lock()


def new_session(path: Path, options: Any, providers: list[Any]) -> Any:
    """Left alone, all of a process's sessions would draw the same random numbers."""
    with _seeding:
        onnxruntime.set_seed(secrets.randbits(31))
        return onnxruntime.InferenceSession(path, options, providers)


def can_pool(path: Path, scratch: Path) -> bool:
    """Any file beside the model, except another model, may hold its weights."""
    others = (one for one in path.parent.rglob("*") if one.is_file() and one.suffix != ".onnx")
    size = sum(one.stat().st_size for one in {path, *others})
    return usable_cores() > 1 and size <= min(_MOST_BYTES, shutil.disk_usage(scratch).free / _ROOM)


class SessionPool:
    """Call `optimize` and `open_single_threaded`. Then any thread may call `run`."""

    def __init__(self, new_options: Callable[[int, bool], Any], folder: Path) -> None:
        """`new_options` takes a number of threads, and whether they spin."""
        self._new_options = new_options
        self._folder = folder
        self._cores = usable_cores()
        self._long_runs = 0
        self._calm_runs = _CALM_RUNS_TO_SPIN
        self._gains_by_threads = False
        self._threaded: dict[bool, Any] = {}  # by whether its threads spin
        self._opening = threading.Lock()

    def optimize(self, path: Path) -> Any:
        """Writes the files. Returns the session that did, which has its own copy of the weights."""
        options = self._new_options(1, False)
        options.optimized_model_filepath = str(self._folder / _MODEL)
        entry = options.add_session_config_entry
        entry("session.optimized_model_external_initializers_file_name", _WEIGHTS)
        entry("session.save_external_prepacked_constant_initializers", "1")
        return new_session(path, options, ["CPUExecutionProvider"])

    def remove_files(self) -> None:
        for name in (_MODEL, _WEIGHTS):
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()

    def open_single_threaded(self) -> Any:
        self._single_threaded = self._open(threads=1, spins=False)
        size = sum(one.stat().st_size for one in self._folder.iterdir())
        self._gains_by_threads = size >= _LARGE_WEIGHTS_BYTES
        return self._single_threaded

    def run(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Calls `work(session, *arguments)`, with the session for the calling thread's batch."""
        if not self._gains_by_threads:
            began = time.perf_counter()
            result = work(self._single_threaded, *arguments)
            is_long = time.perf_counter() - began >= _LONG_RUN_S
            self._long_runs = self._long_runs + 1 if is_long else 0
            self._gains_by_threads |= self._long_runs >= _LONG_RUNS_IN_A_ROW
            return result
        threads, may_spin = core_share(self._cores)
        if threads == 1:
            return work(self._single_threaded, *arguments)
        spins = may_spin and self._calm_runs >= _CALM_RUNS_TO_SPIN
        session = self._threaded.get(spins) or self._open_threaded(spins)
        began, used = time.perf_counter(), time.thread_time()
        result = work(session, *arguments)
        is_calm = time.thread_time() - used >= _CALM_SHARE * (time.perf_counter() - began)
        self._calm_runs = self._calm_runs + 1 if is_calm else 0
        return result

    def _open_threaded(self, spins: bool) -> Any:
        with self._opening:
            if spins not in self._threaded:
                try:
                    self._threaded[spins] = self._open(self._cores, spins)
                except Exception as error:  # the files have been removed, or threads are short
                    log.warning("runs stay on one core, as no further session opened: %s", error)
                    self._threaded[spins] = self._single_threaded
            return self._threaded[spins]

    def _open(self, threads: int, spins: bool) -> Any:
        options = self._new_options(threads, spins)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        path = self._folder / _MODEL
        session = new_session(path, options, ["CPUExecutionProvider"])
        session.disable_fallback()
        return session
