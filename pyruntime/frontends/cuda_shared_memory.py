"""The CUDA shared-memory extension, as one endpoint offers it. An empty name means every region."""

from __future__ import annotations

import asyncio
from typing import Any

from pyruntime import _core
from pyruntime._core import SHARED_MEMORY_IS_OFF, Code, Error
from pyruntime.frontends.shared_memory import unknown_region
from pyruntime.service import Service

_HANDLE_BYTES = 64
_STATUS_KEYS = ("name", "device_id", "byte_size")


class CudaSharedMemory:
    """The server only keeps the handles. The mover, a worker, opens and closes them."""

    def __init__(self, service: Service, regions: _core.SharedRegions | None) -> None:
        self._service = service
        self._regions = regions

    async def register(self, name: str, handle: bytes, device: int, byte_size: int) -> None:
        if self._regions is None:
            raise Error(Code.INVALID_ARGUMENT, SHARED_MEMORY_IS_OFF)
        self._regions.check_name(name)
        problem = self._problem(handle, device, byte_size)
        if problem := problem or await self._visit(handle.hex(), device, byte_size, keeps=True):
            what = f"failed to register CUDA shared memory region {name!r}"
            raise Error(Code.INVALID_ARGUMENT, f"{what}: {problem}")
        try:
            self._regions.add_cuda(name, handle.hex(), device, byte_size)
        except Error:  # another client has taken the name meanwhile
            await self._visit(handle.hex(), device, byte_size, keeps=False)
            raise

    async def unregister(self, name: str) -> None:
        """Once this returns, the client may free its memory."""
        if self._regions is None:
            return
        rows = self._rows(name)
        for row in rows:
            self._regions.remove(row[0])
        for _, device, byte_size, handle in rows:
            await self._visit(handle, device, byte_size, keeps=False)

    def status(self, name: str) -> list[dict[str, Any]]:
        found = [dict(zip(_STATUS_KEYS, row[:3], strict=True)) for row in self._rows(name)]
        if name and not found:
            raise unknown_region("cuda", name)
        return found

    def _rows(self, name: str) -> list[tuple[str, int, int, str]]:
        rows = [] if self._regions is None else self._regions.describe_cuda()
        return [row for row in rows if name in ("", row[0])]

    def _problem(self, handle: bytes, device: int, byte_size: int) -> str:
        count = self._service.gpu_count
        if not count:
            return "this server has no GPU; use system shared memory"
        if len(handle) != _HANDLE_BYTES:
            return f"found a handle of {len(handle)} bytes; a cudaIpcMemHandle_t has 64"
        if not 0 <= device < count:
            return f"found device_id {device}; this server's GPUs are 0 to {count - 1}"
        return "" if byte_size else "found byte_size 0; expected at least 1"

    async def _visit(self, handle: str, device: int, byte_size: int, keeps: bool) -> str:
        """Have the mover open the memory or close it, and return what went wrong."""
        outcome: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def on_done(problem: str) -> None:
            if not outcome.done():
                outcome.set_result(problem)

        _core.visit_cuda_memory(self._service.engine, handle, device, byte_size, keeps, on_done)
        return await outcome
