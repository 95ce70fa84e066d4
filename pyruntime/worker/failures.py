"""Logs a model's failures and words them for the client: exceptions, and misnamed outputs."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable

from pyruntime.backends.base import Config
from pyruntime.backends.common.model_tensors import states
from pyruntime.worker import logs

NameCheck = Callable[[list[str], list[str]], str | None]

_MAX_REPORTS = 64  # a model may make up a name for each response


def describe(model_name: str, error: BaseException) -> str:
    """Log what `execute` raised, and return the client's message."""
    report("execute", error)
    return f"model {model_name!r} failed: {last_line(error)}"


def report(doing: str, error: BaseException) -> None:
    # Not through `logging`, which a model's own configuration may have switched off.
    logs.write(logging.ERROR, f"{doing} raised an exception\n{traceback_of(error)}", depth=1)


def traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()


def last_line(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def name_check(model_name: str, config: Config) -> NameCheck | None:
    """Returns None for a schemaless model, which may give any outputs."""
    return _OutputNames(model_name, config).problem if config["input"] or config["output"] else None


class _OutputNames:
    """Tells an output that has a wrong name from one that is left out on purpose.

    The native code asks only about a response that lacks a requested output and has another.
    """

    def __init__(self, model_name: str, config: Config) -> None:
        self._model_name = model_name
        self._declared = [output["name"] for output in config["output"]]
        self._declared += (state["output_name"] for state in states(config))
        self._reported: set[tuple[str, int]] = set()

    def problem(self, given: list[str], requested: list[str]) -> str | None:
        """The error for a response that lacks a requested output, unless that may be intended."""
        unknown = [name for name in given if name not in self._declared]
        missing = {name.casefold() for name in requested if name not in given}
        if not (unknown and missing):
            return None
        misspelt = [name for name in unknown if name.casefold() in missing]
        is_wrong = bool(misspelt) or len(unknown) == len(given)
        message = (
            f"model {self._model_name!r} returned {(misspelt or unknown)[0]!r}, which is not "
            f"among its outputs: {', '.join(map(repr, self._declared))}"
        )
        report = message, logging.ERROR if is_wrong else logging.WARNING
        if report not in self._reported and len(self._reported) < _MAX_REPORTS:
            self._reported.add(report)
            logs.write(report[1], message, depth=1)
        return message if is_wrong else None
