"""The routes of the shared-memory extensions."""

from __future__ import annotations

from typing import Annotated

import msgspec

from pyruntime.frontends.http.json_bodies import decode_small
from pyruntime.frontends.http.messages import Reply, Request, json_reply
from pyruntime.frontends.http.routing import Route
from pyruntime.frontends.shared_memory import CudaSharedMemory, SystemSharedMemory
from pyruntime.options.access import Api
from pyruntime.service import Service

_SYSTEM = b"/v2/systemsharedmemory"
_CUDA = b"/v2/cudasharedmemory"
_REGION = rb"/region/([^/?]+)"
_ANY_REGION = b"(?:%b)?" % _REGION

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Registration(msgspec.Struct):
    key: str
    byte_size: _Size
    offset: _Size = 0


class _Handle(msgspec.Struct):
    b64: bytes


class _CudaRegistration(msgspec.Struct):
    raw_handle: _Handle
    device_id: int
    byte_size: _Size


def shared_memory_routes(service: Service) -> list[Route]:
    expected = 'a region such as {"key": "/input", "offset": 0, "byte_size": 64}'

    def register(request: Request, name: str) -> Reply:
        region = decode_small(request.body, _Registration, expected)
        memory = SystemSharedMemory(request.regions)
        memory.register(name, region.key, region.offset, region.byte_size)
        return Reply(200)

    def unregister(request: Request, name: str) -> Reply:
        SystemSharedMemory(request.regions).unregister(name)
        return Reply(200)

    def status(request: Request, name: str) -> Reply:
        return json_reply(SystemSharedMemory(request.regions).status(name))

    return [
        (b"POST", _SYSTEM + _REGION + b"/register", Api.SHARED_MEMORY, register),
        (b"POST", _SYSTEM + _ANY_REGION + b"/unregister", Api.SHARED_MEMORY, unregister),
        (b"GET", _SYSTEM + _ANY_REGION + b"/status", Api.SHARED_MEMORY, status),
        *_cuda_routes(service),
    ]


def _cuda_routes(service: Service) -> list[Route]:
    expected = 'a region such as {"raw_handle": {"b64": "..."}, "device_id": 0, "byte_size": 64}'

    async def register(request: Request, name: str) -> Reply:
        region = decode_small(request.body, _CudaRegistration, expected)
        memory = CudaSharedMemory(service, request.regions)
        await memory.register(name, region.raw_handle.b64, region.device_id, region.byte_size)
        return Reply(200)

    async def unregister(request: Request, name: str) -> Reply:
        await CudaSharedMemory(service, request.regions).unregister(name)
        return Reply(200)

    def status(request: Request, name: str) -> Reply:
        return json_reply(CudaSharedMemory(service, request.regions).status(name))

    return [
        (b"POST", _CUDA + _REGION + b"/register", Api.SHARED_MEMORY, register),
        (b"POST", _CUDA + _ANY_REGION + b"/unregister", Api.SHARED_MEMORY, unregister),
        (b"GET", _CUDA + _ANY_REGION + b"/status", Api.SHARED_MEMORY, status),
    ]
