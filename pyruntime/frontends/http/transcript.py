"""Runs one request through a graph, and answers with every step's tensors."""

from __future__ import annotations

import asyncio
from functools import partial

import msgspec

from pyruntime._core import Code, Error, Packet, Transcript
from pyruntime.frontends.http.contexts import json_size_of
from pyruntime.frontends.http.messages import Reply, Request, failure_reply
from pyruntime.frontends.http.routing import Route
from pyruntime.graphs import calls, codecs
from pyruntime.integrations.kserve import bodies
from pyruntime.integrations.kserve.v1_routes import PredictCall
from pyruntime.options import Api
from pyruntime.service import Service

_PATH = rb"/v2/trace/models/([^/?]+)(?:/versions/([^/?]+))?/infer"
_MSGPACK = b"Content-Type: application/msgpack\r\n"


def transcript_routes(service: Service) -> list[Route]:
    handler = partial(_TranscribedCall, service, asyncio.Lock())
    return [(b"POST", _PATH, Api.TRACE | Api.INFERENCE, handler)]


class _TranscribedCall(PredictCall):
    """The body is that of `infer`, or of `:predict`. One runs at a time, to bound the copies."""

    def __init__(
        self, service: Service, turn: asyncio.Lock, request: Request, name: str, version: str
    ) -> None:
        model = service.engine.find(name, version)
        if service.catalog[name].versions[model.version].graph is None:
            raise Error(Code.INVALID_ARGUMENT, f"{name!r} is a single model, and has no steps")
        if model.is_decoupled:
            raise Error(Code.INVALID_ARGUMENT, f"{name!r} is decoupled; a stream is not recorded")
        self._service = service
        self._turn = turn
        self._json_size = json_size_of(request)
        super().__init__(service, request, name, version)

    async def _answer(self) -> Reply:
        from pyruntime.telemetry.transcripts import assemble

        packet, self._packet = self._packet, None
        assert packet is not None
        try:
            packet = await self._decoded(packet)
            async with self._turn:
                recorded = Transcript()
                await calls.call(self._name, self._version, packet, transcript=recorded)
                call = assemble(recorded, self._service.engine, self._service.catalog)
                return Reply(200, msgspec.msgpack.encode(call), _MSGPACK)
        except Exception as error:
            return failure_reply(error)

    async def _decoded(self, packet: Packet) -> Packet:
        body = packet.body or b""
        if self._json_size is not None:
            return await codecs.decode_request(packet, body, codecs.Encoding.JSON, self._json_size)
        if self._inputs is not None:
            return await bodies.to_inputs(packet, self._inputs)
        found = await bodies.outline_if_json(body)
        return await bodies.to_inputs(packet) if found and found.is_v2 else packet
