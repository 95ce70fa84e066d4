"""Which records of a partition this server has finished, committed or not."""

from __future__ import annotations

from typing import Generic, TypeVar

_Run = TypeVar("_Run")


class History(Generic[_Run]):
    """It outlasts assignments, since a record that ran twice would advance its sequence twice."""

    def __init__(self) -> None:
        self.unfinished: dict[int, _Run] = {}  # by offset, the last run of each
        self._read = range(0)
        self._newest_ms = -1

    def is_repeat(self, offset: int, timestamp_ms: int) -> bool:
        """Notes a record, and tells whether it has been read before."""
        if offset in self._read and timestamp_ms <= self._newest_ms:
            return True
        if offset < self._read.stop:  # the log was truncated, or the group's offset moved back
            self.unfinished.clear()
            self._read = range(0)
        self._read = range(self._read.start if self._read else offset, offset + 1)
        self._newest_ms = max(self._newest_ms, timestamp_ms)
        return False
