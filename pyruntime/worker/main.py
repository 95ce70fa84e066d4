"""A worker's main function, which loads one instance of a model, serves it, and unloads it."""

import functools
import gc
import os
import pkgutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import cast

from pyruntime import _worker
from pyruntime.backends.base import Backend, Config, Instance, LoadError
from pyruntime.backends.common import failures
from pyruntime.backends.common.model_tensors import states
from pyruntime.backends.common.parameters import default_threads, instance_count
from pyruntime.common import syscalls
from pyruntime.common.cgroups import usable_cores
from pyruntime.ipc import control, logs
from pyruntime.ipc.control import ControlClient, Message

_THREAD_VARIABLES = {"blas": "OPENBLAS_NUM_THREADS", "openmp": "OMP_NUM_THREADS"}


def run(control_fd: int, shared_counters_fd: int, *channel_fds: int) -> None:
    """On an error this exits at once, since Python would first wait for the model's threads."""
    server = control.client = ControlClient(control_fd, shared_counters_fd)
    try:
        _serve(server, channel_fds)
    except BaseException as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            os._exit((error.code or 0) % 256)
        try:
            failures.report("the worker", error)
        finally:
            os._exit(1)


def _serve(server: ControlClient, channel_fds: tuple[int, ...]) -> None:
    sys.dont_write_bytecode = True  # the repository is the user's
    logs.configure()
    start = cast(control.Start, server.requests.get()["arguments"])
    syscalls.set_title(start["instance_name"])
    name, folder = start["model_name"], Path(start["model_folder"])
    size, device = start["default_max_batch_size"], start["device"]
    instance = Instance(name, start["version"], folder, start["instance_name"], size, device)
    backend, config = _load(start["backend"], instance, server)
    gc.freeze()
    describe = functools.partial(failures.describe, name)
    check_names = failures.name_check(name, config)
    _worker.serve(channel_fds, backend.execute, backend.writes_inputs, check_names, describe)
    try:
        backend.unload()
    except Exception as error:
        failures.report("unloading", error)
    server.notify("unloaded")


def _load(class_name: str, instance: Instance, server: ControlClient) -> tuple[Backend, Config]:
    request = server.requests.get()
    try:
        _limit_threads(request["arguments"]["config"])
        backend: Backend = pkgutil.resolve_name(class_name)(instance)
        if request["method"] == "complete":
            completed = backend.complete_config(request["arguments"]["config"])
            server.send(Message(id=request["id"], result=completed))
            request = server.requests.get()
        config = request["arguments"]["config"]
        backend.load(config)
        if config["model_warmup"]:
            from pyruntime.worker.warmup import warm_up  # few models need it

            warm_up(backend, config, instance)
    except LoadError as error:
        server.send(Message(id=request["id"], error=str(error)))
        sys.exit(1)
    except Exception as error:
        # The server logs it, because sibling instances will fail in the same way.
        why, traceback = failures.last_line(error), failures.traceback_of(error)
        server.send(Message(id=request["id"], error=why, traceback=traceback))
        sys.exit(1)
    if check := getattr(backend, "is_ready", None):
        threading.Thread(target=_answer_readiness_checks, args=(server, check), daemon=True).start()
    takes_device_inputs = getattr(backend, "takes_device_inputs", False)
    state_outputs = [state["output_name"] for state in states(config)]
    _worker.place_tensors(instance.device, takes_device_inputs, state_outputs)
    capabilities = {"checks_readiness": bool(check), "takes_device_inputs": takes_device_inputs}
    server.send(Message(id=request["id"], result=capabilities))
    return backend, config


def _answer_readiness_checks(server: ControlClient, is_ready: Callable[[], bool]) -> None:
    """On a thread of its own, so that an answer waits for no request."""
    while True:
        request = server.requests.get()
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
