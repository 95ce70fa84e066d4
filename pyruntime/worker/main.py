"""A worker's main function, which loads one instance of a model, serves it, and unloads it."""

import functools
import gc
import os
import sys
import threading
from collections.abc import Callable
from typing import cast

from pyruntime import _worker
from pyruntime.backends.base import Config
from pyruntime.backends.common import failures
from pyruntime.backends.common.model_tensors import states
from pyruntime.backends.common.parameters import default_threads, instance_count
from pyruntime.common import syscalls
from pyruntime.common.cgroups import usable_cores
from pyruntime.ipc import control, logs
from pyruntime.ipc.control import ControlClient, Message
from pyruntime.worker import loading, threads

_THREAD_VARIABLES = {"blas": "OPENBLAS_NUM_THREADS", "openmp": "OMP_NUM_THREADS"}


def run(control_fd: int, shared_counters_fd: int, *fds: int) -> None:
    server = control.client = ControlClient(control_fd, shared_counters_fd)
    with loading.exiting_on_error():
        sys.dont_write_bytecode = True  # the repository is the user's
        logs.configure()
        first = server.receive()
        start = cast(control.Start, first["arguments"])
        syscalls.set_title(start["instance_name"])
        if first["method"] == "host":
            threads.host(*fds)
        else:
            _serve(server, start, fds)


def _serve(server: ControlClient, start: control.Start, channel_fds: tuple[int, ...]) -> None:
    instance, request = loading.instance_of(start), server.receive()
    _limit_threads(request["arguments"]["config"])
    if not (loaded := loading.load(start["backend"], instance, server, request)):
        sys.exit(1)
    backend, request = loaded
    config = request["arguments"]["config"]
    if check := getattr(backend, "is_ready", None):
        threading.Thread(target=_answer_readiness_checks, args=(server, check), daemon=True).start()
    takes_device_inputs = getattr(backend, "takes_device_inputs", False)
    state_outputs = [state["output_name"] for state in states(config)]
    _worker.place_tensors(instance.device, takes_device_inputs, state_outputs)
    capabilities = {"checks_readiness": bool(check), "takes_device_inputs": takes_device_inputs}
    server.send(Message(id=request["id"], result=capabilities))
    gc.freeze()
    syscalls.keep_freed_heap()  # until the server finds this worker idle
    describe = functools.partial(failures.describe, instance.model_name)
    check_names = failures.name_check(instance.model_name, config)
    _worker.serve(channel_fds, backend.execute, backend.writes_inputs, check_names, describe)
    loading.unload(backend)
    server.notify("unloaded")


def _answer_readiness_checks(server: ControlClient, is_ready: Callable[[], bool]) -> None:
    """On a thread of its own, so that an answer waits for no request."""
    while True:
        request = server.receive()
        try:
            answer = is_ready()
        except Exception as error:
            failures.report("is_ready", error)
            answer = False
        server.send(Message(id=request["id"], result=answer))


def _limit_threads(config: Config) -> None:
    """Divides the cores among instances, since BLAS and OpenMP would each take them all.

    These are defaults, set before the model is imported. It or the environment may override them.
    """
    if any(map(os.environ.get, (*_THREAD_VARIABLES.values(), "MKL_NUM_THREADS"))):
        return
    shares = {
        "blas": max(1, usable_cores() // instance_count(config)),
        "openmp": default_threads(config),  # PyTorch's pool is OpenMP's
    }
    limits = {api: most for api, most in shares.items() if most < len(os.sched_getaffinity(0))}
    if limits:
        import threadpoolctl

        threadpoolctl.threadpool_limits(limits)  # NumPy's is loaded already
        os.environ.update({_THREAD_VARIABLES[api]: str(most) for api, most in limits.items()})
