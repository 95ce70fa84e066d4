"""gRPC's standard health service: serving means ready."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

from pyruntime._core import Code, Error
from pyruntime.config.schema import Message
from pyruntime.service import Json, Service

_WATCH_PERIOD_S = 0.2


async def check(service: Service) -> Json:
    """Whatever service is named, as in Triton."""
    return {"status": "SERVING" if await service.is_ready() else "NOT_SERVING"}


async def watch(service: Service, requests: AsyncIterator[Message]) -> AsyncIterator[Json]:
    if await anext(requests, None) is None:
        raise Error(Code.INVALID_ARGUMENT, "the request ended before its message began")
    reported = None
    while True:
        if (status := await check(service)) != reported:
            yield (reported := status)
        await asyncio.sleep(_WATCH_PERIOD_S)
