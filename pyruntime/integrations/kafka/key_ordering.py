"""Keeps records and step calls that share a key, or a sequence, in their order of arrival."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable, Iterable

# By key, the last position in that key's queue. An empty queue has no entry.
KeyQueues = dict[Hashable, "QueuePosition"]


class QueuePosition:
    """A position in the queue of each of its keys. It joins all at once, so none can deadlock."""

    def __init__(self, queues: KeyQueues, keys: Iterable[Hashable]) -> None:
        self._queues = queues
        self.keys = list(keys)
        self._left: asyncio.Event = asyncio.Event()
        self._ahead = [queues[key]._left for key in self.keys if key in queues]
        queues.update(dict.fromkeys(self.keys, self))

    async def wait(self) -> None:
        """Returns when the positions just ahead of it have left."""
        for left in self._ahead:
            await left.wait()

    def leave(self) -> None:
        self._left.set()
        for key in self.keys:
            if self._queues.get(key) is self:
                del self._queues[key]
