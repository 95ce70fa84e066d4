"""Decides whether models are ready: their workers are up, and any `is_ready` method says yes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection

from pyruntime import _core
from pyruntime.ipc.control import CallError

_WAIT_S = 0.8  # within the second that a Kubernetes probe allows by default
_HUNG_AFTER_S = 5.0


class Probe:
    """One instance's `is_ready`. Checks that overlap share one call of it."""

    def __init__(self, model: _core.Model, is_ready: Callable[[], Awaitable[bool]]) -> None:
        self.model = model
        self._is_ready = is_ready
        self._asking: asyncio.Task[None] | None = None
        self._asked_at = 0.0
        self._answer = False

    async def check(self) -> bool:
        """If the instance is slow to answer, its previous answer is used, until it seems hung."""
        if self._asking is None or self._asking.done():
            self._asking, self._asked_at = asyncio.create_task(self._ask()), time.monotonic()
        elif time.monotonic() - self._asked_at > _HUNG_AFTER_S:
            return False
        await asyncio.wait([self._asking], timeout=_WAIT_S)
        return self._answer

    async def _ask(self) -> None:
        try:
            answer = await self._is_ready()
        except CallError:
            answer = False
        self._answer = answer and time.monotonic() - self._asked_at <= _HUNG_AFTER_S


class Readiness:
    def __init__(self, engine: _core.Engine) -> None:
        self.probes: set[Probe] = set()
        self._engine = engine

    async def check_model(self, name: str, version: str) -> bool:
        """False for an unknown model. Raises `_core.Error` if `version` is not a number."""
        try:
            model = self._engine.find(name, version)
        except _core.Error as error:
            if error.args[0] is _core.Code.INVALID_ARGUMENT:
                raise
            return False
        return await self.check([model])

    async def check(self, models: Collection[_core.Model]) -> bool:
        """Whether these models have their workers, and none of those says that it is not ready."""
        if not all(model.is_ready for model in models):
            return False
        checks = [probe.check() for probe in self.probes if probe.model in models]
        return not checks or all(await asyncio.gather(*checks))
