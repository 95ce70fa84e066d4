"""The routes of the shared-memory extensions."""

from __future__ import annotations

from typing import Annotated

import msgspec

from pyruntime._core import SharedRegions
from pyruntime.frontends.http.json_bodies import decode_small
from pyruntime.frontends.http.messages import Reply, Request, json_reply
from pyruntime.frontends.http.routing import Handler
from pyruntime.frontends.shared_memory import SharedMemory, cuda_status, refuse_cuda_region

_SYSTEM = b"/v2/systemsharedmemory"
_CUDA = b"/v2/cudasharedmemory"
_REGION = rb"/region/([^/?]+)"
_ANY_REGION = b"(?:%b)?" % _REGION

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Registration(msgspec.Struct):
    key: str
    byte_size: _Size
    offset: _Size = 0


def shared_memory_routes(regions: SharedRegions | None) -> list[tuple[bytes, bytes, Handler]]:
    memory = SharedMemory(regions)

    def register(request: Request, name: str) -> Reply:
        region = _registration(request.body)
        memory.register(name, region.key, region.offset, region.byte_size)
        return Reply(200)

    def unregister(_: Request, name: str) -> Reply:
        memory.unregister(name)
        return Reply(200)

    def status(_: Request, name: str) -> Reply:
        return json_reply(memory.status(name))

    return [
        (b"POST", _SYSTEM + _REGION + b"/register", register),
        (b"POST", _SYSTEM + _ANY_REGION + b"/unregister", unregister),
        (b"GET", _SYSTEM + _ANY_REGION + b"/status", status),
        (b"POST", _CUDA + _REGION + b"/register", lambda *_: refuse_cuda_region()),
        (b"POST", _CUDA + _ANY_REGION + b"/unregister", lambda *_: Reply(200)),
        (b"GET", _CUDA + _ANY_REGION + b"/status", lambda _, name: json_reply(cuda_status(name))),
    ]


def _registration(body: bytearray) -> _Registration:
    expected = 'a region such as {"key": "/input", "offset": 0, "byte_size": 64}'
    return decode_small(body, _Registration, expected)
