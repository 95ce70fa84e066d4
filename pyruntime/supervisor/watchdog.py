"""Kills a worker that passes its execution timeout, or hangs on work that nobody waits for.

Both checks run on timers, so requests pay nothing for them.
"""

from __future__ import annotations

import asyncio

from pyruntime import _core
from pyruntime.config.execution_timeout import PARAMETER
from pyruntime.supervisor.process import Process

_FIRST_LIMIT_S = 300.0
_LONGEST_LIMIT_S = 3600.0
_CHECKS_PER_LIMIT = 10


class HangLimit:
    """How long a worker may go on with abandoned work. A version's workers share one."""

    def __init__(self) -> None:
        self.seconds = _FIRST_LIMIT_S


class Watchdog:
    def __init__(self, engine: _core.Engine, link: _core.WorkerLink, process: Process) -> None:
        self._engine = engine
        self._link = link
        self._process = process
        self._loop = asyncio.get_running_loop()
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def limit_executions(self, seconds: float) -> None:
        """From now on, kill the worker if one batch takes longer than this."""
        if self._link.silent_seconds >= seconds:
            self._engine.on_doorbell()  # its result may have come while the loop was busy
        if (left := seconds - self._link.silent_seconds) > 0:
            self._timers["execution"] = self._loop.call_later(left, self.limit_executions, seconds)
        else:
            self._process.kill(f"was killed for passing {PARAMETER} ({seconds:g})")

    def limit_hangs(self, limit: HangLimit, least_s: float) -> None:
        """From now on, kill the worker if it stays that long at work whose callers have gone."""
        seconds = max(limit.seconds, least_s)
        if self._link.seconds_abandoned() >= seconds:
            self._engine.on_doorbell()  # likewise
        if self._link.seconds_abandoned() < seconds:
            interval = limit.seconds / _CHECKS_PER_LIMIT
            self._timers["hang"] = self._loop.call_later(interval, self.limit_hangs, limit, least_s)
        else:
            self._process.kill(
                f"was killed as hung, {seconds:g} s after its last caller had gone (to allow "
                f"longer, set {PARAMETER})"
            )
            # It may only have been slow, as a model that compiles on its first request is.
            limit.seconds = min(2 * limit.seconds, _LONGEST_LIMIT_S)

    def cancel(self) -> None:
        for timer in self._timers.values():
            timer.cancel()
