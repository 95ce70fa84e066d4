"""The system and CUDA shared-memory extensions, behind both the HTTP routes and the gRPC methods.

An empty name means every region. `regions` is None on an endpoint that does not allow shared
memory. It neither shows nor changes what other endpoints registered, but listing or unregistering
all regions still succeeds there, because clients do both routinely.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from pyruntime import _core
from pyruntime._core import SHARED_MEMORY_IS_OFF, Code, Error, SharedRegions
from pyruntime.common.tasks import resolve
from pyruntime.service import Json, Service

_CUDA_HANDLE_BYTES = 64


@dataclass
class SharedMemory:
    """Of CUDA memory, the server only keeps handles. The GPU copy worker opens and closes them."""

    service: Service
    regions: SharedRegions | None

    def register_system(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self._require_regions().add(name, key, offset, byte_size)

    def unregister_system(self, name: str) -> None:
        if self.regions is None:
            return
        for known, *_ in self.regions.describe():
            if name in ("", known):
                self.regions.remove(known)

    def system_status(self, name: str) -> list[Json]:
        rows = [] if self.regions is None else self.regions.describe()
        return _status("system", name, ("name", "key", "offset", "byte_size"), rows)

    async def register_cuda(self, name: str, handle: bytes, device: int, byte_size: int) -> None:
        regions = self._require_regions()
        regions.check_name(name)
        problem = self._problem(handle, device, byte_size)
        problem = problem or await self._set_open(handle.hex(), device, byte_size, is_open=True)
        if problem:
            what = f"failed to register CUDA shared memory region {name!r}"
            raise Error(Code.INVALID_ARGUMENT, f"{what}: {problem}")
        try:
            regions.add_cuda(name, handle.hex(), device, byte_size)
        except Error:  # another client has taken the name meanwhile
            await self._set_open(handle.hex(), device, byte_size, is_open=False)
            raise

    async def unregister_cuda(self, name: str) -> None:
        """Once this returns, the client may free its memory."""
        if self.regions is None:
            return
        rows = [row for row in self.regions.describe_cuda() if name in ("", row[0])]
        for row in rows:
            self.regions.remove(row[0])
        for _, device, byte_size, handle in rows:
            await self._set_open(handle, device, byte_size, is_open=False)

    def cuda_status(self, name: str) -> list[Json]:
        rows = [] if self.regions is None else self.regions.describe_cuda()
        return _status("cuda", name, ("name", "device_id", "byte_size"), rows)

    def _require_regions(self) -> SharedRegions:
        if self.regions is None:
            raise Error(Code.INVALID_ARGUMENT, SHARED_MEMORY_IS_OFF)
        return self.regions

    def _problem(self, handle: bytes, device: int, byte_size: int) -> str:
        count = self.service.gpu_count
        if not count:
            return "this server has no GPU; use system shared memory"
        if len(handle) != _CUDA_HANDLE_BYTES:
            return f"found a handle of {len(handle)} bytes; a cudaIpcMemHandle_t has 64"
        if not 0 <= device < count:
            return f"found device_id {device}; this server's GPUs are 0 to {count - 1}"
        return "" if byte_size else "found byte_size 0; expected at least 1"

    async def _set_open(self, handle: str, device: int, byte_size: int, is_open: bool) -> str:
        """Has the copy worker open or close the memory. Returns what went wrong, or ""."""
        outcome: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        on_done = partial(resolve, outcome)
        _core.visit_cuda_memory(self.service.engine, handle, device, byte_size, is_open, on_done)
        return await outcome


def _status(
    kind: str, name: str, keys: tuple[str, ...], rows: Sequence[tuple[object, ...]]
) -> list[Json]:
    found = [dict(zip(keys, row, strict=False)) for row in rows if name in ("", row[0])]
    if name and not found:
        raise Error(Code.NOT_FOUND, f"Unable to find {kind} shared memory region: {name[:200]!r}")
    return found
