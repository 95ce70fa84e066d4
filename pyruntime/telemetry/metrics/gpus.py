"""Reads the GPUs' load, memory and power from NVML, the driver's monitoring library.

A call can take milliseconds, so a thread takes the readings and a scrape never waits for the
driver. NVML does not initialise CUDA.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

_SHORTEST_INTERVAL_S = 0.01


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
    def __init__(self, interval_ms: float) -> None:
        self.readings: list[GpuReading] = []  # the latest
        self._interval_s = max(_SHORTEST_INTERVAL_S, interval_ms / 1000)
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
