"""The parts of `pb_utils` that call the server: logging, and loading and unloading models."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Mapping
from typing import Any

from pyruntime._worker import TritonModelException
from pyruntime.worker import child_rpc, control_client, logs, syscalls
from pyruntime.worker.control import CallError


class Logger:
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR
    VERBOSE = logging.DEBUG

    @staticmethod
    def log(message: str, level: int = INFO) -> None:
        if level not in (Logger.INFO, Logger.WARNING, Logger.ERROR, Logger.VERBOSE):
            raise TypeError(f"level is {level!r}; use Logger.INFO, WARNING, ERROR or VERBOSE")
        _log(level, message)

    @staticmethod
    def log_info(message: str) -> None:
        _log(Logger.INFO, message)

    @staticmethod
    def log_warn(message: str) -> None:
        _log(Logger.WARNING, message)

    @staticmethod
    def log_error(message: str) -> None:
        _log(Logger.ERROR, message)

    @staticmethod
    def log_verbose(message: str) -> None:
        _log(Logger.VERBOSE, message)


def _log(level: int, message: object) -> None:
    if message is None:
        raise TypeError("the message to log must be text, not None")
    logs.write(level, message, depth=2)


@child_rpc.in_worker
def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    if not isinstance(config, str):
        raise TypeError(f"config must be JSON in a str, not {type(config).__name__}")
    if not isinstance(files, Mapping | None):
        raise TritonModelException(
            f"failed to load model {model_name!r}: files should be a dictionary of file paths and "
            f"file contents, not {type(files).__name__}"
        )
    with contextlib.ExitStack() as held:
        fds = {}
        for key, content in (files or {}).items():
            file = held.enter_context(os.fdopen(syscalls.memfd_create("pyruntime-upload"), "wb"))
            file.write(content)
            file.flush()
            fds[key] = file.fileno()
        _call("load model", "load_model", model_name, config=config, files=fds)


@child_rpc.in_worker
def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    if unload_dependents not in (True, False):
        raise TypeError(f"unload_dependents must be True or False, not {unload_dependents!r}")
    _call("unload model", "unload_model", model_name, dependents=bool(unload_dependents))


@child_rpc.in_worker
def is_model_ready(model_name: str, model_version: str = "") -> bool:
    if model_version is None:
        raise TypeError("model_version must be a str, not None; leave it out to mean any version")
    return bool(
        _call("check model readiness", "is_model_ready", model_name, version=str(model_version))
    )


def _call(doing: str, method: str, model_name: str | bytes, **arguments: Any) -> Any:
    if isinstance(model_name, bytes):  # as it is when it comes from a BYTES input
        model_name = model_name.decode()
    if not isinstance(model_name, str):
        raise TypeError(f"model_name must be a str, not {model_name!r}")
    try:
        return control_client.current().call(method, name=model_name, **arguments)
    except CallError as error:
        raise TritonModelException(f"Failed to {doing}: {error}") from None
