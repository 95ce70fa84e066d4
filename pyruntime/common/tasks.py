"""Helpers for running coroutines together or in the background, and blocking calls off the loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from typing import Any, ParamSpec, TypeVar

from pyruntime.common import bulk
from pyruntime.common.affinity import unpin

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def spawn(work: Coroutine[Any, Any, None], running: set[asyncio.Task[None]]) -> asyncio.Task[None]:
    """A task that is in `running` until it ends. The loop itself holds tasks only weakly."""
    task = asyncio.create_task(work)
    running.add(task)
    task.add_done_callback(running.remove)
    return task


def resolve(future: asyncio.Future[_Result], result: _Result) -> None:
    """Does nothing if the future has an outcome, as when whoever waited has been cancelled."""
    if not future.done():
        future.set_result(result)


async def all_or_none(work: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """Like `asyncio.TaskGroup`, which needs Python 3.11: the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def cancel_all(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Returns once they have ended, however they did."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def off_loop(
    work: Callable[_Args, _Result], *args: _Args.args, **kwargs: _Args.kwargs
) -> _Result:
    """Runs `work` on a daemon thread, so that a hung file system cannot delay the exit."""
    outcome: concurrent.futures.Future[_Result] = concurrent.futures.Future()

    def run() -> None:
        unpin()
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work(*args, **kwargs))
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)


class ThreadTask:
    """Runs `work` on a bulk thread. Back on the loop, one of the callbacks gets its outcome."""

    def __init__(
        self,
        work: Callable[[], _Result],
        on_result: Callable[[_Result], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._on_result: Callable[[Any], None] = on_result
        self._on_error = on_error
        self._work: Callable[[], _Result] | None = work
        self._cleanup: Callable[[], None] | None = None
        bulk.run(self._run).add_done_callback(self._on_done)

    def cancel(self, cleanup: Callable[[], None] = lambda: None) -> None:
        """Drops the outcome. `cleanup` runs on the loop, once the thread has finished."""
        self._work, self._cleanup = None, cleanup

    def _run(self) -> object:
        work, self._work = self._work, None
        return None if work is None else work()

    def _on_done(self, future: asyncio.Future[object]) -> None:
        on_result, on_error = self._on_result, self._on_error
        del self._on_result, self._on_error  # their owner refers to us, and holds a large body
        error = future.exception()
        if self._cleanup is not None:
            self._cleanup()
        elif error is None:
            on_result(future.result())
        else:
            on_error(error)
