"""The few calls of NVML, the driver's monitoring library, that the metrics need.

NVML does not initialise CUDA. A call can take milliseconds, and releases the GIL meanwhile.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

_UUID_BYTES = 96
_MEMORY_VERSION = 2 << 24


class _Utilization(ctypes.Structure):
    _fields_ = (("gpu", ctypes.c_uint), ("memory", ctypes.c_uint))


class _Memory(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint),
        *((name, ctypes.c_ulonglong) for name in ("total", "reserved", "free", "used")),
    )


class Reading(NamedTuple):
    """None is what this GPU does not report. With MIG, for one, there is no utilization."""

    busy_percent: int | None
    total_bytes: int | None
    used_bytes: int | None
    milliwatts: int | None
    limit_milliwatts: int | None
    millijoules: int | None  # since the driver was loaded


class Gpu:
    def __init__(self, library: ctypes.CDLL, handle: ctypes.c_void_p, uuid: str) -> None:
        self._library = library
        self._handle = handle
        self.uuid = uuid

    def read(self) -> Reading:
        busy = self._get("UtilizationRates", _Utilization())
        memory = self._get("MemoryInfo_v2", _Memory(_MEMORY_VERSION | ctypes.sizeof(_Memory)))
        return Reading(
            getattr(busy, "gpu", None),
            getattr(memory, "total", None),
            getattr(memory, "used", None),
            getattr(self._get("PowerUsage", ctypes.c_uint()), "value", None),
            getattr(self._get("PowerManagementLimit", ctypes.c_uint()), "value", None),
            getattr(self._get("TotalEnergyConsumption", ctypes.c_ulonglong()), "value", None),
        )

    def _get(self, what: str, result: Any) -> Any:
        call = getattr(self._library, f"nvmlDeviceGet{what}", None)  # an old driver lacks some
        return result if call and call(self._handle, ctypes.byref(result)) == 0 else None


def gpus() -> list[Gpu]:
    """Those that this process may read. There are none without a driver."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return []
    count = ctypes.c_uint()
    if library.nvmlInit_v2() or library.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        return []
    found = []
    for index in range(count.value):
        handle, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(_UUID_BYTES)
        if library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == 0 and (
            library.nvmlDeviceGetUUID(handle, uuid, _UUID_BYTES) == 0
        ):
            found.append(Gpu(library, handle, uuid.value.decode()))
    return found
