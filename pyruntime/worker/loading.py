"""Loads and unloads a backend as the server asks, and reports its failures."""

import contextlib
import os
import pkgutil
from collections.abc import Iterator
from pathlib import Path

from pyruntime.backends.base import Backend, Instance, LoadError
from pyruntime.backends.common import failures
from pyruntime.ipc.control import ControlClient, Message, Start, ThreadControl


@contextlib.contextmanager
def exiting_on_error() -> Iterator[None]:
    """Ends the process at once, since Python would first wait for the model's threads."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            os._exit((error.code or 0) % 256)
        try:
            failures.report("the worker", error)
        finally:
            os._exit(1)


def instance_of(start: Start) -> Instance:
    name, folder = start["model_name"], Path(start["model_folder"])
    size, device = start["default_max_batch_size"], start["device"]
    return Instance(name, start["version"], folder, start["instance_name"], size, device)


def load(
    class_name: str, instance: Instance, server: ControlClient | ThreadControl, request: Message
) -> tuple[Backend, Message] | None:
    """Returns the backend and the unanswered `load`, or None once it has reported a failure."""
    try:
        backend: Backend = pkgutil.resolve_name(class_name)(instance)
        if request["method"] == "complete":
            completed = backend.complete_config(request["arguments"]["config"])
            server.send(Message(id=request["id"], result=completed))
            request = server.receive()
        config = request["arguments"]["config"]
        backend.load(config)
        if config["model_warmup"]:
            from pyruntime.worker.warmup import warm_up  # few models need it

            warm_up(backend, config, instance)
    except LoadError as error:
        server.send(Message(id=request["id"], error=str(error)))
        return None
    except Exception as error:
        # The server logs it, because sibling instances will fail in the same way.
        why, traceback = failures.last_line(error), failures.traceback_of(error)
        server.send(Message(id=request["id"], error=why, traceback=traceback))
        return None
    return backend, request


def unload(backend: Backend) -> None:
    try:
        backend.unload()
    except Exception as error:
        failures.report("unloading", error)
