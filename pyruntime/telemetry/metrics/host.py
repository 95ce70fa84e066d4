"""Reads the host's CPU load and memory from /proc, for the nv_cpu_* metrics."""

from __future__ import annotations

import time
from pathlib import Path
from typing import NamedTuple

_SHORTEST_INTERVAL_S = 1.0  # the kernel counts in hundredths of a second


class HostReading(NamedTuple):
    utilization: float  # from 0 to 1, over all cores, since the last reading
    total_bytes: int
    used_bytes: int


class HostMonitor:
    def __init__(self) -> None:
        self._since = time.monotonic()
        self._busy, self._total = _cpu_ticks()
        self._utilization = 0.0

    def read(self) -> HostReading:
        if (now := time.monotonic()) - self._since >= _SHORTEST_INTERVAL_S:
            busy, total = _cpu_ticks()
            share = (busy - self._busy) / max(total - self._total, 1)
            self._utilization = min(max(share, 0.0), 1.0)  # iowait can run backwards
            self._since, self._busy, self._total = now, busy, total
        return HostReading(self._utilization, *_memory_bytes())


def _memory_bytes() -> tuple[int, int]:
    """The total, and how much of it is not available."""
    rows = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    sizes = {name: int(kib) << 10 for name, kib, *_ in rows}
    return sizes["MemTotal:"], sizes["MemTotal:"] - sizes["MemAvailable:"]


def _cpu_ticks() -> tuple[int, int]:
    with Path("/proc/stat").open() as file:
        user, nice, system, idle, iowait, *others = map(int, file.readline().split()[1:9])
    busy = user + nice + system + sum(others)
    return busy, busy + idle + iowait
