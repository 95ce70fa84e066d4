"""Turns an exception that a model raised into a log record and a message for the client."""

from __future__ import annotations

import logging
import traceback

from pyruntime.worker import logs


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
