"""Reads the load and memory of the host, from /proc, and of the GPUs, from the driver's NVML."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_SHORTEST_HOST_INTERVAL_S = 1.0  # the kernel counts in hundredths of a second
_SHORTEST_GPU_INTERVAL_S = 0.01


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
        if (now := time.monotonic()) - self._since >= _SHORTEST_HOST_INTERVAL_S:
            busy, total = _cpu_ticks()
            share = (busy - self._busy) / max(total - self._total, 1)
            self._utilization = min(max(share, 0.0), 1.0)  # iowait can run backwards
            self._since, self._busy, self._total = now, busy, total
        rows = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
        sizes = {name: int(kib) << 10 for name, kib, *_ in rows}
        used_bytes = sizes["MemTotal:"] - sizes["MemAvailable:"]
        return HostReading(self._utilization, sizes["MemTotal:"], used_bytes)


def _cpu_ticks() -> tuple[int, int]:
    with Path("/proc/stat").open() as file:
        user, nice, system, idle, iowait, *others = map(int, file.readline().split()[1:9])
    busy = user + nice + system + sum(others)
    return busy, busy + idle + iowait


class GpuReading(NamedTuple):
    """None is what this GPU does not report. With MIG, for example, there is no utilization."""

    uuid: str
    utilization: float | None  # from 0 to 1
    total_bytes: int | None
    used_bytes: int | None
    watts: float | None
    limit_watts: float | None
    joules: float | None  # since the first reading


class GpuMonitor:
    """Reads on a thread, since a call to NVML can take milliseconds. It does not start CUDA."""

    def __init__(self, interval_ms: float) -> None:
        self.readings: list[GpuReading] = []  # the latest
        self._interval_s = max(_SHORTEST_GPU_INTERVAL_S, interval_ms / 1000)
        self._first_millijoules: dict[str, int] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._poll, name="gpu-metrics", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _poll(self) -> None:
        gpus = _open_gpus()
        while gpus:
            self.readings = [self._read(uuid, handle) for uuid, handle in gpus.items()]
            if self._closed.wait(min(self._interval_s, threading.TIMEOUT_MAX)):
                return

    def _read(self, uuid: str, handle: object) -> GpuReading:
        import pynvml

        def query(function: Callable[..., Any], *arguments: object) -> Any:
            try:
                return function(handle, *arguments)
            except pynvml.NVMLError:  # not supported by this GPU, or by an old driver
                return None

        busy = query(pynvml.nvmlDeviceGetUtilizationRates)
        memory = query(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2)
        milliwatts = query(pynvml.nvmlDeviceGetPowerUsage)
        limit_milliwatts = query(pynvml.nvmlDeviceGetPowerManagementLimit)
        if (millijoules := query(pynvml.nvmlDeviceGetTotalEnergyConsumption)) is not None:
            millijoules -= self._first_millijoules.setdefault(uuid, millijoules)
        return GpuReading(
            uuid,
            utilization=busy and busy.gpu / 100,
            total_bytes=memory and memory.total,
            used_bytes=memory and memory.used,
            watts=milliwatts and milliwatts / 1000,
            limit_watts=limit_milliwatts and limit_milliwatts / 1000,
            joules=millijoules and millijoules / 1000,
        )


def _open_gpus() -> dict[str, object]:
    """NVML's handle of each GPU that this process may read, by UUID."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return {}  # with no driver, importing pynvml would only slow the start by 10 ms or more
    import pynvml

    gpus = {}
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                gpus[pynvml.nvmlDeviceGetUUID(handle)] = handle
    return gpus
