"""Keeps what shares a key, or a sequence, in the order of its arrival."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable, Iterable

# By name, the last place that was taken and has not been left.
Lines = dict[Hashable, "Place"]


class Place:
    """It stands in the line of each of its names. All are joined at once, so none can deadlock."""

    def __init__(self, lines: Lines, names: Iterable[Hashable]) -> None:
        self._lines = lines
        self.names = list(names)
        self._left: asyncio.Event = asyncio.Event()
        self._before = [lines[name]._left for name in self.names if name in lines]
        lines.update(dict.fromkeys(self.names, self))

    async def turn(self) -> None:
        for left in self._before:
            await left.wait()

    def leave(self) -> None:
        self._left.set()
        for name in self.names:
            if self._lines.get(name) is self:
                del self._lines[name]
