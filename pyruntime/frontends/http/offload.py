"""Work that would hold the event loop up."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Job:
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
        """Drops the outcome. `cleanup` runs on the loop, once no thread is at work."""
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
