"""KServe's V1 protocol. An InferenceGraph takes the body as it is, and other models its tensors."""

from __future__ import annotations

import asyncio
import codecs
from collections.abc import Callable
from functools import partial

from pyruntime._core import Code, Error, Packet, UnreadAnswer, forward_headers
from pyruntime.common.compression import MAX_DEFLATED_ON_LOOP
from pyruntime.frontends.http.compression import compressed, preferred_coding
from pyruntime.frontends.http.contexts import context_of
from pyruntime.frontends.http.messages import (
    JSON,
    Reply,
    Request,
    error_reply,
    failure_reply,
    json_reply,
)
from pyruntime.frontends.http.routing import Route
from pyruntime.graphs import calls
from pyruntime.integrations.kserve import bodies, v1
from pyruntime.options import Api
from pyruntime.repository.catalog import State, Version
from pyruntime.service import Service

_MODEL = rb"/v1/models/([^/?]+?)(?:/versions/([^/?:]+))?"
_OPAQUE = b"Content-Type: application/octet-stream\r\n"


def v1_routes(service: Service) -> list[Route]:
    def models(_: Request) -> Reply:
        entries = service.catalog.values()
        return json_reply({"models": sorted(e.name for e in entries if e.state is State.READY)})

    async def model_ready(_: Request, name: str, version: str) -> Reply:
        if await service.is_model_ready(name, version):
            return json_reply({"name": name, "ready": True})
        if name not in service.catalog:
            return error_reply(404, f"Model with name {name[:200]} does not exist.")
        return error_reply(503, f"Model with name {name} is not ready.")

    def explain(_: Request, name: str, version: str) -> Reply:
        service.engine.find(name, version)
        return error_reply(501, "there is no :explain; serve the explainer as a model of its own")

    return [
        (b"POST", _MODEL + b":predict", Api.INFERENCE, partial(PredictCall, service)),
        (b"POST", _MODEL + b":explain", Api.INFERENCE, explain),
        (b"GET", b"/v1/models/?", Api.METADATA, models),
        (b"GET", _MODEL + b"(?<!:predict)(?<!:explain)", Api.HEALTH, model_ready),
    ]


class PredictCall:
    _respond: Callable[[Reply], None] | None = None
    _task: asyncio.Task[Reply]
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, service: Service, request: Request, name: str, version: str) -> None:
        number = service.engine.find(name, version).version
        found = service.catalog[name].versions[number]
        if found.model.is_decoupled:
            problem = f"model {name!r} is decoupled, and :predict takes a single response"
            raise Error(Code.UNSUPPORTED, f"{problem}; use generate_stream or ModelStreamInfer")
        self._name, self._version = name, version
        self._inputs = None if found.model.takes_packets else v1.Inputs(found.config)
        self._limit_s = _server_write_s(found)
        self._coding = preferred_coding(request.headers.get(b"accept-encoding", b""))
        body, request.body = bytes(request.body).removeprefix(codecs.BOM_UTF8), bytearray()
        headers = request.headers
        self._trace = headers.get(b"traceparent", b""), headers.get(b"tracestate", b"")
        packet = Packet(service.engine, context_of(request, found.model)).replace(body=body)
        if request.forwarded:
            packet = forward_headers(packet, request.forwarded)
        self._packet: Packet | None = packet
        self._reservation = request.reservation

    def start(self, respond: Callable[[Reply], None]) -> None:
        self._respond = respond
        loop = asyncio.get_running_loop()
        self._task = loop.create_task(self._answer())
        self._task.add_done_callback(self._on_done)
        if self._limit_s is not None:
            late = f"no reply in {self._limit_s} s, which is routerTimeouts.serverWrite"
            self._timer = loop.call_later(self._limit_s, lambda: self._end(error_reply(504, late)))

    def cancel(self) -> None:
        self._respond = None
        self._task.cancel()
        if self._timer is not None:
            self._timer.cancel()

    def _on_done(self, task: asyncio.Task[Reply]) -> None:
        if not task.cancelled():
            self._end(task.result())

    def _end(self, reply: Reply) -> None:
        respond = self._respond
        self.cancel()
        if respond is not None:
            respond(reply)

    async def _answer(self) -> Reply:
        packet, self._packet = self._packet, None
        assert packet is not None
        try:
            if self._inputs is not None:
                packet = await bodies.to_inputs(packet, self._inputs)
            packet = await calls.call(
                self._name,
                self._version,
                packet,
                http_trace=self._trace,
                reservation=self._reservation,
            )
            unprinted = UnreadAnswer(packet.engine, self._name, self._version, packet.nbytes)
            try:
                reply = await _reply(packet)
            finally:
                unprinted.release()
        except Exception as error:
            return failure_reply(error)
        if self._coding is None or reply.status != 200:
            return reply
        if len(reply.body) <= MAX_DEFLATED_ON_LOOP:
            return compressed(reply, self._coding)
        return await asyncio.to_thread(compressed, reply, self._coding)


def _server_write_s(version: Version) -> int | None:
    if not version.model.takes_packets:
        return None
    from pyruntime.integrations.kserve.definition import InferenceGraph

    graph = version.definition
    return graph.spec.timeouts.server_write if isinstance(graph, InferenceGraph) else None


async def _reply(packet: Packet) -> Reply:
    if (body := packet.body) is not None:
        is_json = await bodies.outline_if_json(body) is not None
        return Reply(packet.http_status or 200, body, JSON if is_json else _OPAQUE)
    if packet.code is not Code.OK:
        return failure_reply(Error(packet.code, packet.message))
    return Reply(200, await bodies.to_json(packet), JSON)
