"""The methods of the shared-memory extensions."""

from __future__ import annotations

from collections.abc import Callable

from pyruntime.config.schema import Message
from pyruntime.frontends.shared_memory import SharedMemory, cuda_status, refuse_cuda_region
from pyruntime.service import Json, Service


def _register(service: Service, ask: Message) -> Json:
    SharedMemory(service.regions).register(ask.name, ask.key, ask.offset, ask.byte_size)
    return {}


def _unregister(service: Service, ask: Message) -> Json:
    SharedMemory(service.regions).unregister(ask.name)
    return {}


def _status(service: Service, ask: Message) -> Json:
    return _by_name(SharedMemory(service.regions).status(ask.name))


def _by_name(regions: list[Json]) -> Json:
    return {"regions": {region["name"]: region for region in regions}}


SHARED_MEMORY_METHODS: dict[str, Callable[[Service, Message], Json]] = {
    "SystemSharedMemoryRegister": _register,
    "SystemSharedMemoryUnregister": _unregister,
    "SystemSharedMemoryStatus": _status,
    "CudaSharedMemoryRegister": lambda *_: refuse_cuda_region(),
    "CudaSharedMemoryUnregister": lambda *_: {},
    "CudaSharedMemoryStatus": lambda _, ask: _by_name(cuda_status(ask.name)),
}
