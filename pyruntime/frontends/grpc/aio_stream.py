"""ModelStreamInfer on the grpcio transport. The order and the limits are `_core.InferStream`'s."""

from __future__ import annotations

import asyncio

from pyruntime import _core
from pyruntime.frontends.grpc.aio_stalls import WriteWatch
from pyruntime.frontends.grpc.methods import Call, shutting_down


class StreamInfer:
    def __init__(
        self,
        engine: _core.Engine,
        call: Call,
        metadata: _core.CallMetadata,
        regions: _core.SharedRegions | None,
    ) -> None:
        self._call = call
        self._has_news = asyncio.Event()
        self._has_room = asyncio.Event()
        self._stream = _core.InferStream(engine, metadata, regions, self._has_news.set)

    async def serve(self, draining: asyncio.Event) -> None:
        """Raises the Error that is the call's status."""
        reading = asyncio.create_task(self._read())
        reading.add_done_callback(lambda _: self._has_news.set())
        stopping = asyncio.create_task(draining.wait())
        stopping.add_done_callback(lambda _: reading.cancel())
        try:
            while not (reading.done() and self._stream.is_idle):
                await self._has_news.wait()
                self._has_news.clear()
                await self._write()
            if reading.cancelled():
                raise shutting_down()
            reading.result()
        finally:
            reading.cancel()
            stopping.cancel()
            self._stream.close()

    async def _read(self) -> None:
        while (message := await self._call.read()) is not None:
            self._stream.submit(message)
            self._has_news.set()  # a refusal is ready at once
            while not self._stream.takes_request:
                self._has_room.clear()
                await self._has_room.wait()

    async def _write(self) -> None:
        writing = asyncio.current_task()
        assert writing is not None
        while True:
            message = self._stream.next()
            self._has_room.set()
            if message is None:
                return
            watch = WriteWatch(self._stream.is_in_the_way, writing.cancel)
            try:
                await self._call.write(message)
            finally:
                watch.close()
