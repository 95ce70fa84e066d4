"""Running coroutines together. `asyncio.TaskGroup` needs Python 3.11."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterable


async def all_or_none(work: Iterable[Awaitable[None]]) -> None:
    """Run all at once. At the first failure, cancel the rest, wait for them, and raise it."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
