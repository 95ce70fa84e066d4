"""A queue and a thread for log records, so that a blocked output never stalls the event loop.

Unlike logging's QueueListener, it is bounded in bytes, counts what it drops, and closes in time.
"""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from pyruntime.common.affinity import unpin

THREAD_NAME = "pyruntime-log"

_MAX_QUEUED_BYTES = 4 << 20
_CLOSE_TIMEOUT_S = 1.0

_Record = TypeVar("_Record")


class LogQueue(Generic[_Record]):
    """Its thread calls `deliver` with the queued records, and the number that were dropped."""

    def __init__(self, deliver: Callable[[list[_Record], int], None]) -> None:
        self._deliver = deliver
        self._changed = threading.Condition()
        self._records: list[_Record] = []
        self._bytes = 0  # of those, and of the ones that are being delivered
        self._dropped = 0
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def put(self, record: _Record, size: int, wait_s: float = 0) -> None:
        """Waits up to `wait_s` for the delivery, but not if earlier records are still waiting."""
        with self._changed:
            is_behind = self._bytes > 0
            if self._bytes >= _MAX_QUEUED_BYTES:
                self._dropped += 1
                return
            self._records.append(record)
            self._bytes += size
            self._changed.notify_all()
            if wait_s and not is_behind:
                self._changed.wait_for(lambda: not self._bytes, wait_s)

    def close(self) -> None:
        """Gives the queued records a moment to be delivered."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        unpin()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._records or self._dropped or self._is_closed)
                records, size, dropped = self._records, self._bytes, self._dropped
                self._records, self._dropped = [], 0
            if not records and not dropped:
                return
            self._deliver(records, dropped)
            records.clear()
            with self._changed:
                self._bytes -= size
                self._changed.notify_all()


def describe_dropped(dropped: int) -> str:
    return f"{dropped} records are missing here, because the log was not read fast enough"
