"""Runs a handler's slow work in the background: on another thread, or as an asyncio task."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from pyruntime._core import Code, Error
from pyruntime.frontends.http.messages import Reply, failure_reply

T = TypeVar("T")

_running: set[asyncio.Task[Reply]] = set()  # the loop refers to a task only weakly


class ThreadTask:
    """Runs `work` on another thread. Back on the loop, one of the callbacks gets its outcome."""

    def __init__(
        self,
        work: Callable[[], T],
        on_result: Callable[[T], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._on_result: Callable[[Any], None] = on_result
        self._on_error = on_error
        self._work: Callable[[], T] | None = work
        self._cleanup: Callable[[], None] | None = None
        asyncio.get_running_loop().run_in_executor(None, self._run).add_done_callback(self._on_done)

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


class AsyncHandler:
    """Runs an `async` handler, to its end even if the client leaves, so no change is half made."""

    def __init__(self, handler: Coroutine[Any, Any, Reply]) -> None:
        self._handler = handler
        self._respond: Callable[[Reply], None] | None = None

    def start(self, respond: Callable[[Reply], None]) -> None:
        self._respond = respond
        task = asyncio.create_task(self._handler)
        _running.add(task)
        task.add_done_callback(self._on_done)

    def cancel(self) -> None:
        self._respond = None

    def _on_done(self, task: asyncio.Task[Reply]) -> None:
        _running.discard(task)
        if task.cancelled():
            reply = failure_reply(Error(Code.UNAVAILABLE, "the server is shutting down"))
        elif (error := task.exception()) is not None:
            reply = failure_reply(error)
        else:
            reply = task.result()
        if self._respond is not None:
            self._respond(reply)
