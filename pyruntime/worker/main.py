"""A worker's life: load one instance of a model, serve it, and unload it."""

from __future__ import annotations

import gc
import json
import logging
import os
import pkgutil
import socket
import sys
import traceback
from pathlib import Path
from typing import BinaryIO

from pyruntime import _worker
from pyruntime.backends.base import Backend, Instance, LoadError
from pyruntime.worker import control, lifetime

log = logging.getLogger("pyruntime")


def run(server: socket.socket, channel_fds: list[int]) -> None:
    lifetime.restore_signals_in_children()
    sys.dont_write_bytecode = True  # the repository is the user's
    with server, server.makefile("rb") as orders:
        server.sendall(b"%d\n" % os.getpid())
        start: control.Start = json.loads(orders.readline())
        lifetime.set_title(start["instance_name"])
        _log_as(start["instance_name"])
        try:
            backend = _load(start, orders, server)
        except Exception as error:
            why = str(error) if isinstance(error, LoadError) else _report("loading", error)
            server.sendall(control.encode(control.Reply(error=why)))
            sys.exit(1)
    gc.freeze()

    def describe(error: BaseException) -> str:
        return f"model {start['model_name']!r} failed: {_report('execute', error)}"

    _worker.serve(channel_fds, backend.execute, backend.writes_inputs, describe)
    try:
        backend.unload()
    except Exception as error:
        _report("unloading", error)


def _load(start: control.Start, orders: BinaryIO, server: socket.socket) -> Backend:
    folder = Path(start["model_folder"])
    instance = Instance(start["model_name"], start["version"], folder, start["instance_name"])
    backend: Backend = pkgutil.resolve_name(start["backend"])(instance)
    order: control.Order = json.loads(orders.readline())
    if order["action"] == "complete":
        completed = backend.complete_config(order["config"])
        server.sendall(control.encode(control.Reply(config=completed)))
        order = json.loads(orders.readline())
    backend.load(order["config"])
    server.sendall(control.encode(control.Reply()))
    return backend


def _report(doing: str, error: BaseException) -> str:
    """Log the whole traceback, and return its last line."""
    log.error("%s raised an exception", doing, exc_info=error)
    return "".join(traceback.format_exception_only(error)).strip()


def _log_as(instance_name: str) -> None:
    handler = logging.StreamHandler()
    layout = "%(asctime)s %(levelname)s [%(instance)s] %(message)s"
    handler.setFormatter(logging.Formatter(layout, defaults={"instance": instance_name}))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # the root logger is the model's to configure
