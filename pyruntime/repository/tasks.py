"""Running coroutines together. `asyncio.TaskGroup` needs Python 3.11."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from pyruntime.supervisor.affinity import unpin

_Result = TypeVar("_Result")


async def all_or_none(work: Iterable[Awaitable[None]]) -> None:
    """Run all at once. At the first failure, cancel the rest, wait for them, and raise it."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def off_loop(work: Callable[[], _Result]) -> _Result:
    """Run on a thread of its own, which a hung file system cannot make the server wait for."""
    outcome: concurrent.futures.Future[_Result] = concurrent.futures.Future()

    def run() -> None:
        unpin()
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
