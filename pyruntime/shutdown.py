"""Requests that a server stop: signals, or calls from the program that embeds it."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class StopRequests:
    """Each request ends one stage of `server.run`: loading, serving, or a wait during shutdown."""

    def __init__(self) -> None:
        self._arrived: asyncio.Queue[None] = asyncio.Queue()

    def add(self) -> None:
        self._arrived.put_nowait(None)

    async def wait(self) -> None:
        await self._arrived.get()

    async def race(self, work: Coroutine[Any, Any, None], timeout_s: float | None = None) -> bool:
        """Whether the work ended before a request or the timeout, either of which cancels it."""
        working = asyncio.create_task(work)
        tasks = (working, asyncio.create_task(self.wait()))
        await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        if not working.cancelled():
            working.result()
        return tasks[1].cancelled() and not working.cancelled()
