"""Runs one request through a graph, and answers with every step's tensors."""

from __future__ import annotations

import asyncio
from functools import partial

import msgspec

from pyruntime._core import Code, Error, Packet, Transcript
from pyruntime.frontends.http.messages import Reply, Request, json_size_of
from pyruntime.frontends.http.packet_request import PacketRequest
from pyruntime.frontends.http.routing import Route
from pyruntime.graphs import calls, codecs
from pyruntime.options.access import Api
from pyruntime.service import Service

_PATH = rb"/v2/trace/models/([^/?]+)(?:/versions/([^/?]+))?/infer"
_MSGPACK = b"Content-Type: application/msgpack\r\n"


class TranscriptRequest(PacketRequest):
    """The body is that of `infer`. One runs at a time, to bound the copies."""

    def __init__(
        self, service: Service, lock: asyncio.Lock, request: Request, name: str, version: str
    ) -> None:
        model = service.engine.find(name, version)
        if service.catalog[name].versions[model.version].graph is None:
            raise Error(Code.INVALID_ARGUMENT, f"{name!r} is a single model, and has no steps")
        if model.is_decoupled:
            raise Error(Code.INVALID_ARGUMENT, f"{name!r} is decoupled; a stream is not recorded")
        self._service = service
        self._lock = lock
        self.json_size = json_size_of(request)
        super().__init__(service, request, name, version)

    async def answer(self) -> Reply:
        from pyruntime.telemetry.transcripts import assemble

        packet = await self.decode(self.take_packet())
        async with self._lock:
            recorded = Transcript()
            await calls.call(self.name, self.version, packet, transcript=recorded)
            call = assemble(recorded, self._service.engine, self._service.catalog)
            return Reply(200, msgspec.msgpack.encode(call), _MSGPACK)

    async def decode(self, packet: Packet) -> Packet:
        body = packet.body or b""
        return await codecs.decode_request(packet, body, codecs.Encoding.JSON, self.json_size)


def transcript_routes(
    service: Service, handler: type[TranscriptRequest] = TranscriptRequest
) -> list[Route]:
    return [(b"POST", _PATH, Api.TRACE | Api.INFERENCE, partial(handler, service, asyncio.Lock()))]
