"""How far a partition may be committed, while its records finish in any order."""

from __future__ import annotations

from collections import OrderedDict


class Progress:
    """It lasts for one assignment of the partition, and holds only the unfinished offsets."""

    def __init__(self) -> None:
        self._open: OrderedDict[int, None] = OrderedDict()
        self._end = 0

    @property
    def committable(self) -> int:
        """The offset of the first record that is not finished."""
        return next(iter(self._open), self._end)

    def begin(self, offset: int) -> bool:
        """False if the offsets have gone back, as after a log's truncation."""
        if offset < self._end:
            return False
        self._open[offset] = None
        self._end = offset + 1
        return True

    def finish(self, offset: int) -> None:
        del self._open[offset]
