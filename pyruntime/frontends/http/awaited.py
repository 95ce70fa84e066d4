"""The reply of an `async` handler."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from pyruntime._core import Code, Error
from pyruntime.frontends.http.messages import Reply, failure_reply

_running: set[asyncio.Task[Reply]] = set()  # the loop refers to a task only weakly


class Awaited:
    """The handler runs to its end even if its client leaves, so that no change is half made."""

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
