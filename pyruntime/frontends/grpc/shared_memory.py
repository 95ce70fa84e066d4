"""The methods of the shared-memory extensions."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from pyruntime._core import SharedRegions
from pyruntime.config.schema import Message
from pyruntime.frontends.cuda_shared_memory import CudaSharedMemory
from pyruntime.frontends.shared_memory import SharedMemory
from pyruntime.service import Json, Service

_Regions = SharedRegions | None  # those of the client's user


def _register(service: Service, regions: _Regions, ask: Message) -> Json:
    SharedMemory(regions).register(ask.name, ask.key, ask.offset, ask.byte_size)
    return {}


def _unregister(service: Service, regions: _Regions, ask: Message) -> Json:
    SharedMemory(regions).unregister(ask.name)
    return {}


def _status(service: Service, regions: _Regions, ask: Message) -> Json:
    return _by_name(SharedMemory(regions).status(ask.name))


async def _register_cuda(service: Service, regions: _Regions, ask: Message) -> Json:
    memory = CudaSharedMemory(service, regions)
    await memory.register(ask.name, ask.raw_handle, ask.device_id, ask.byte_size)
    return {}


async def _unregister_cuda(service: Service, regions: _Regions, ask: Message) -> Json:
    await CudaSharedMemory(service, regions).unregister(ask.name)
    return {}


def _cuda_status(service: Service, regions: _Regions, ask: Message) -> Json:
    return _by_name(CudaSharedMemory(service, regions).status(ask.name))


def _by_name(regions: list[Json]) -> Json:
    return {"regions": {region["name"]: region for region in regions}}


SHARED_MEMORY_METHODS: dict[str, Callable[[Service, _Regions, Message], Json | Awaitable[Json]]] = {
    "SystemSharedMemoryRegister": _register,
    "SystemSharedMemoryUnregister": _unregister,
    "SystemSharedMemoryStatus": _status,
    "CudaSharedMemoryRegister": _register_cuda,
    "CudaSharedMemoryUnregister": _unregister_cuda,
    "CudaSharedMemoryStatus": _cuda_status,
}
