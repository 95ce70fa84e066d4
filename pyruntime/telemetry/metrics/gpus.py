"""The GPUs' metrics. A thread reads them, so that a scrape never waits for the driver."""

from __future__ import annotations

import threading

from pyruntime.telemetry.metrics import nvml
from pyruntime.telemetry.metrics.exposition import plain_family

_SHORTEST_INTERVAL_S = 0.01

# The type, the meaning, the field of a reading, and how many of the field's units make one.
_FAMILIES = {
    "nv_gpu_utilization": ("gauge", "The GPU's load, from 0 to 1", "busy_percent", 100),
    "nv_gpu_memory_total_bytes": ("gauge", "The GPU's memory", "total_bytes", 1),
    "nv_gpu_memory_used_bytes": ("gauge", "The GPU's memory that is in use", "used_bytes", 1),
    "nv_gpu_power_usage": ("gauge", "Watts that the GPU draws", "milliwatts", 1000),
    "nv_gpu_power_limit": ("gauge", "Watts that the GPU may draw", "limit_milliwatts", 1000),
    "nv_energy_consumption": ("counter", "Joules since the server started", "millijoules", 1000),
}


class GpuMeter:
    def __init__(self, interval_ms: float) -> None:
        self.families = ""  # as of the last reading
        self._interval_s = max(_SHORTEST_INTERVAL_S, interval_ms / 1000)
        self._first_millijoules: dict[str, int] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="gpu-metrics", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        gpus = nvml.gpus()
        while gpus:
            self.families = _families({gpu.uuid: self._read(gpu) for gpu in gpus})
            if self._closed.wait(min(self._interval_s, threading.TIMEOUT_MAX)):
                return

    def _read(self, gpu: nvml.Gpu) -> nvml.Reading:
        reading = gpu.read()
        if reading.millijoules is None:
            return reading
        first = self._first_millijoules.setdefault(gpu.uuid, reading.millijoules)
        return reading._replace(millijoules=reading.millijoules - first)


def _families(readings: dict[str, nvml.Reading]) -> str:
    parts = []
    for name, (kind, meaning, field, units) in _FAMILIES.items():
        values = [
            ([("gpu_uuid", uuid)], value / units)
            for uuid, reading in readings.items()
            if (value := getattr(reading, field)) is not None
        ]
        parts.append(plain_family(kind, name, meaning, values))
    return "".join(parts)
