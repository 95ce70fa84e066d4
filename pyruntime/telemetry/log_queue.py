"""Takes log records away from the loop, so that an output that nobody reads holds nothing up."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from pyruntime.supervisor.affinity import unpin

THREAD_NAME = "pyruntime-log"

_MOST_WAITING_BYTES = 4 << 20
_CLOSING_TIME_S = 1.0

_Record = TypeVar("_Record")


class LogQueue(Generic[_Record]):
    """Its thread calls `deliver` with the records that wait, and how many more found no room."""

    def __init__(self, deliver: Callable[[list[_Record], int], None]) -> None:
        self._deliver = deliver
        self._changed = threading.Condition()
        self._records: list[_Record] = []
        self._bytes = 0  # of those, and of the ones that are being delivered
        self._left_out = 0
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def put(self, record: _Record, size: int, wait_s: float = 0) -> None:
        """Waits up to `wait_s` for the delivery, but not if earlier records are still waiting."""
        with self._changed:
            is_behind = self._bytes > 0
            if self._bytes >= _MOST_WAITING_BYTES:
                self._left_out += 1
                return
            self._records.append(record)
            self._bytes += size
            self._changed.notify_all()
            if wait_s and not is_behind:
                self._changed.wait_for(lambda: not self._bytes, wait_s)

    def close(self) -> None:
        """Gives the records that wait a moment to be delivered."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(_CLOSING_TIME_S)

    def _run(self) -> None:
        unpin()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._records or self._left_out or self._is_closed)
                records, size, left_out = self._records, self._bytes, self._left_out
                self._records, self._left_out = [], 0
            if not records and not left_out:
                return
            self._deliver(records, left_out)
            records.clear()
            with self._changed:
                self._bytes -= size
                self._changed.notify_all()


def describe_gap(left_out: int) -> str:
    return f"{left_out} records are missing here, because the log was not read fast enough"
