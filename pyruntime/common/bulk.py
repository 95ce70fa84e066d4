"""Runs slow computations, such as codecs and compression, on the server's bulk threads.

Those have a low priority, so the work should release the GIL. Work that waits, as for a file or a
name server, belongs on `tasks.off_loop` instead.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from pyruntime import _core

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

_is_exiting = False
_exit_lock = threading.Lock()


def run(
    work: Callable[_Args, _Result], *args: _Args.args, **kwargs: _Args.kwargs
) -> asyncio.Future[_Result]:
    """Cancelling the future skips work that has not begun.

    The loop's thread drops `work` and its arguments, and only once they are no longer in use.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[_Result] = loop.create_future()
    held: list[Callable[[], _Result]] = [lambda: work(*args, **kwargs)]
    results: list[_Result] = []
    errors: list[Exception] = []

    def finish() -> None:
        nonlocal future
        held.clear()
        if not future.cancelled():
            if errors:
                future.set_exception(errors[0])
            else:
                future.set_result(results[0])
        results.clear()
        errors.clear()
        del future  # or an error's traceback would close a cycle through `job`, keeping `args`

    def job() -> None:
        try:
            if not future.cancelled():
                results.append(held[0]())
        except Exception as error:
            errors.append(error)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(finish)

    with _exit_lock:
        is_started = not _is_exiting and _core.start_bulk_call(job)
    if not is_started:
        job()
    return future


@atexit.register
def _finish_calls() -> None:
    """A thread that asks for the GIL while the interpreter is being finalized is killed."""
    global _is_exiting
    with _exit_lock:
        _is_exiting = True
    _core.wait_for_bulk_calls()


def _after_fork() -> None:
    global _exit_lock
    _exit_lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
