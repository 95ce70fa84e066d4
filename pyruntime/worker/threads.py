"""Runs instances of built-in backends on the threads of one process.

The main thread starts one for each set of descriptors that `supervisor/hosts.py` sends. A model's
first thread loads it, any others share that copy, and the last to end unloads it.
"""

import contextlib
import functools
import gc
import os
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from pyruntime import _worker
from pyruntime.backends.base import Backend
from pyruntime.backends.common import failures
from pyruntime.common import syscalls
from pyruntime.ipc import control
from pyruntime.ipc.control import Message, ThreadControl, ThreadStart
from pyruntime.worker import loading


@dataclass
class _Model:
    backend: Backend
    check_names: failures.NameCheck | None
    threads: int = 0


_models: dict[int, _Model] = {}  # by `model_key`
_counting = threading.Lock()


def host(requests_fd: int) -> None:
    """Runs until the server kills the process, which it does when no instance is left."""
    requests = socket.socket(fileno=requests_fd)
    while fds := socket.recv_fds(requests, 1, control.MOST_FDS)[1]:
        try:
            threading.Thread(target=_run, args=fds, daemon=True).start()
        except RuntimeError:  # there are too many threads, which the server learns by the hang-up
            for fd in fds:
                os.close(fd)
    threading.Event().wait()


def _run(control_fd: int, *channel_fds: int) -> None:
    with loading.exiting_on_error(), contextlib.closing(ThreadControl(control_fd)) as server:
        control.of_thread.set(server)
        unused = list(channel_fds)
        with contextlib.suppress(ConnectionError):
            server.introduce()
            if _serve(server, unused):
                gc.collect()  # a cycle must not keep an unloaded model's weights
        for fd in unused:
            os.close(fd)
        server.notify("unloaded")


def _serve(server: ThreadControl, channel_fds: list[int]) -> bool:
    """Empties `channel_fds` if it takes them over. Returns whether the model has gone."""
    start = cast(ThreadStart, server.receive()["arguments"])
    syscalls.set_title(start["instance_name"])
    with _using_model(server, start) as model, contextlib.suppress(ConnectionError):
        if model:
            server.receive()  # `serve`
            fds, channel_fds[:] = channel_fds[:], []
            backend = model.backend
            describe = functools.partial(failures.describe, start["model_name"])
            _worker.serve_on_thread(
                fds, backend.execute, backend.writes_inputs, model.check_names, describe
            )
    return start["model_key"] not in _models


@contextlib.contextmanager
def _using_model(server: ThreadControl, start: ThreadStart) -> Iterator[_Model | None]:
    """Answers the server's `load`. Yields None if that has failed."""
    key, request = start["model_key"], server.receive()
    with _counting:
        if model := _models.get(key):
            model.threads += 1
    if model is None:
        scratch = Path(start["scratch_folder"]) if start["scratch_folder"] else None
        instance = replace(loading.instance_of(start), divides_cores=True, scratch_folder=scratch)
        if not (loaded := loading.load(start["backend"], instance, server, request)):
            yield None
            return
        backend, request = loaded
        check_names = failures.name_check(instance.model_name, request["arguments"]["config"])
        model = _models[key] = _Model(backend, check_names, threads=1)
    is_thread_safe = getattr(model.backend, "is_thread_safe", False)
    server.send(Message(id=request["id"], result={"is_thread_safe": is_thread_safe}))
    yield model
    with _counting:
        model.threads -= 1
        if model.threads:
            return
        del _models[key]
    loading.unload(model.backend)
