"""Serializes the loads and unloads of each model, and detects a load that would wait for itself."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pyruntime._core import Code, Error
from pyruntime.supervisor.runtime import loading_caller


class ModelLocks:
    """A lock for each model. There is none over all, since one model's load may ask for another."""

    def __init__(self) -> None:
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # For each lock, the `loading_caller` of everyone who holds it or waits for it.
        self._users: defaultdict[str, Counter[str | None]] = defaultdict(Counter)

    @asynccontextmanager
    async def hold(self, name: str) -> AsyncIterator[None]:
        """Raises Error if the model's own load is waiting, directly or not, for this caller."""
        user = loading_caller.get()
        if user is not None and name in self._waiting_for(user):
            through = "" if name == user else f" through {user!r}"
            problem = f"model {name!r} is still loading, and would wait for itself{through}"
            raise Error(Code.INVALID_ARGUMENT, problem)
        self._users[name] += Counter([user])
        try:
            async with self._locks[name]:
                yield
        finally:
            self._users[name] -= Counter([user])
            if not self._users[name]:
                del self._users[name], self._locks[name]

    def _waiting_for(self, name: str) -> list[str]:
        """The model, and those whose loads wait for it."""
        found = [name]
        for one in found:
            found += (user for user in self._users.get(one, ()) if user and user not in found)
        return found
