"""An array of doubles in shared memory, through which workers update metrics without a message.

The first cell is the lowest level that the server's log shows. The rest hold Python models' custom
metrics, and the server allocates them. Each series has a head, and also a share for each `Metric`
object that updates it:

    head:  epoch, base
    share: epoch, total, then a count for each bucket of a histogram

Its value is the base, plus the totals of the shares that are in the head's epoch. Setting a gauge
writes the base and begins a new epoch. Only its owner writes a share, so processes need no lock.
"""

from __future__ import annotations

import mmap
import os

from pyruntime.common import syscalls

CELL_COUNT = 1 << 23  # 64 MiB of addresses, of which only the cells in use take memory
LOG_LEVEL = 0
EPOCH, BASE = 0, 1  # within a head
TOTAL, COUNTS = 1, 2  # within a share, after its EPOCH
HEAD_CELLS = 2

_BYTES = 8 * CELL_COUNT


def create() -> int:
    fd = syscalls.memfd_create("pyruntime-counters")
    os.ftruncate(fd, _BYTES)
    return fd


def cells_of(fd: int) -> memoryview[float]:
    return memoryview(mmap.mmap(fd, _BYTES)).cast("d")
