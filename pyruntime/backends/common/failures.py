"""Logs a model's failures and words them for the client: exceptions, and misnamed outputs."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable

from pyruntime.backends.base import Config
from pyruntime.backends.common.model_tensors import states
from pyruntime.ipc import logs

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
    """Tells an output that has a wrong name from one that is left out on purpose.

    The native code asks only about a response that lacks a requested output and has another.
    """
    if not config["input"] and not config["output"]:
        return None  # a schemaless model may give any outputs
    declared = [output["name"] for output in config["output"]]
    declared += (state["output_name"] for state in states(config))
    reported: set[tuple[int, str]] = set()

    def problem(given: list[str], requested: list[str]) -> str | None:
        unknown = [name for name in given if name not in declared]
        missing = {name.casefold() for name in requested if name not in given}
        if not (unknown and missing):
            return None
        misspelt = [name for name in unknown if name.casefold() in missing]
        is_wrong = bool(misspelt) or len(unknown) == len(given)
        message = (
            f"model {model_name!r} returned {(misspelt or unknown)[0]!r}, which is not "
            f"among its outputs: {', '.join(map(repr, declared))}"
        )
        level = logging.ERROR if is_wrong else logging.WARNING
        if (level, message) not in reported and len(reported) < _MAX_REPORTS:
            reported.add((level, message))
            logs.write(level, message, depth=1)
        return message if is_wrong else None

    return problem
