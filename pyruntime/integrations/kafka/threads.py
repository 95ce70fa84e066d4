"""The threads that wait in librdkafka, and how they reach the loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable

from pyruntime.supervisor.affinity import unpin

POLL_S = 0.25  # how long a thread sleeps in librdkafka before it looks for other work


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> None:
    """From a client's thread, which may outlast the loop if no broker answers."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


def start_thread(name: str, work: Callable[[], None]) -> asyncio.Event:
    """The event is set when the work has ended. The server can exit without waiting for that."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def run() -> None:
        unpin()
        try:
            work()
        finally:
            post(loop, ended.set)

    threading.Thread(target=run, name=name, daemon=True).start()
    return ended


async def wait_for(event: asyncio.Event, timeout_s: float) -> bool:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), timeout_s)
    return event.is_set()
