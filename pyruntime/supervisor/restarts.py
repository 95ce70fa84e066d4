"""Restarts a worker that has crashed or been killed, with a growing pause between attempts."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pyruntime.config.errors import ConfigError, as_utf8
from pyruntime.supervisor.launch import WorkerError
from pyruntime.supervisor.worker import Worker

log = logging.getLogger("pyruntime")

_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 5.0
_STEADY_AFTER_S = 10.0  # a worker that lived this long is replaced at once


@dataclass
class Health:
    """The state of the workers of one model version."""

    instances: int = 0  # how many it should have
    running: int = 0
    restarts: int = 0
    outage: str = ""  # how the last one died, and why it has not restarted if it has not


async def keep_alive(
    name: str,
    worker: Worker,
    health: Health,
    restart: Callable[[], Awaitable[Worker]],
    on_failure: Callable[[str], None],
) -> None:
    """Runs until it is cancelled. `on_failure` gets the reason whenever `restart` fails."""
    pause = 0.0
    while True:
        started = time.monotonic()
        ending = await worker.wait()
        health.running -= 1
        log.error("worker %r %s; starting another", name, ending)
        health.outage = outage = as_utf8(f"worker {name!r} {ending}")
        if time.monotonic() - started > _STEADY_AFTER_S:
            pause = 0.0
        while True:
            await asyncio.sleep(pause)
            pause = min(max(2 * pause, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
            try:
                worker = await restart()
                break
            except (ConfigError, OSError, WorkerError) as error:
                log.error("worker %r did not restart: %s", name, error)
                health.outage = as_utf8(f"{outage}, and did not restart: {error}")
                on_failure(f"its worker {ending}, and did not restart: {error}")
        health.restarts += 1
