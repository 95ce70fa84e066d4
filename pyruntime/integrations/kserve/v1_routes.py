"""KServe's V1 protocol. An InferenceGraph takes the body as it is, and other models its tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from pyruntime._core import Code, Error, Packet, UnreadResponse, preferred_coding
from pyruntime.common import bulk
from pyruntime.common.compression import MAX_DEFLATED_ON_LOOP
from pyruntime.frontends.http.compression import compressed
from pyruntime.frontends.http.messages import (
    JSON,
    Reply,
    Request,
    error_reply,
    failure_reply,
    json_reply,
)
from pyruntime.frontends.http.packet_request import (
    PacketRequest,
    TranscriptRequest,
    transcript_routes,
)
from pyruntime.frontends.http.routing import Route
from pyruntime.graphs import calls
from pyruntime.integrations.kserve import bodies
from pyruntime.options.access import Api
from pyruntime.repository.catalog import State
from pyruntime.repository.loaded_version import LoadedVersion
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
        (b"POST", _MODEL + b":predict", Api.INFERENCE, partial(PredictRequest, service)),
        (b"POST", _MODEL + b":explain", Api.INFERENCE, explain),
        (b"GET", b"/v1/models/?", Api.METADATA, models),
        (b"GET", _MODEL + b"(?<!:predict)(?<!:explain)", Api.HEALTH, model_ready),
        *transcript_routes(service, _PredictTranscript),
    ]


class PredictRequest(PacketRequest):
    def __init__(self, service: Service, request: Request, name: str, version: str) -> None:
        super().__init__(service, request, name, version)
        if self.target.model.is_decoupled:
            problem = f"model {name!r} is decoupled, and :predict takes a single response"
            raise Error(Code.UNSUPPORTED, f"{problem}; use generate_stream or ModelStreamInfer")
        self.time_limit = _time_limit(self.target)
        headers = request.headers
        self._coding = preferred_coding(headers.get(b"accept-encoding", b""))
        self._trace = headers.get(b"traceparent", b""), headers.get(b"tracestate", b"")
        self._reservation = request.reservation

    async def answer(self) -> Reply:
        packet = self.take_packet()
        if not self.target.model.takes_packets:
            packet = await bodies.to_inputs(packet, bodies.ModelInputs(self.target.config))
        packet = await calls.call(
            self.name, self.version, packet, http_trace=self._trace, reservation=self._reservation
        )
        unprinted = UnreadResponse(packet.engine, self.name, self.version, packet.nbytes)
        try:
            reply = await _reply(packet)
        finally:
            unprinted.release()
        if not self._coding or reply.status != 200:
            return reply
        if len(reply.body) <= MAX_DEFLATED_ON_LOOP:
            return compressed(reply, self._coding)
        return await bulk.run(compressed, reply, self._coding)


class _PredictTranscript(TranscriptRequest):
    """Lets the transcript route take the body of `:predict` too."""

    def start(self, respond: Callable[[Reply], None]) -> None:
        self.time_limit = _time_limit(self.target)
        super().start(respond)

    async def decode(self, packet: Packet) -> Packet:
        if self.json_size is not None:
            return await super().decode(packet)
        if not self.target.model.takes_packets:
            return await bodies.to_inputs(packet, bodies.ModelInputs(self.target.config))
        found = await bodies.outline_if_json(packet.body or b"")
        return await bodies.to_inputs(packet) if found and found.is_v2 else packet


def _time_limit(version: LoadedVersion) -> tuple[float, str] | None:
    if not version.model.takes_packets:
        return None
    from pyruntime.integrations.kserve.definition import InferenceGraph

    graph = version.definition
    seconds = graph.spec.timeouts.server_write if isinstance(graph, InferenceGraph) else None
    if seconds is None:
        return None
    return seconds, f"no reply in {seconds} s, which is routerTimeouts.serverWrite"


async def _reply(packet: Packet) -> Reply:
    if (body := packet.body) is not None:
        is_json = await bodies.outline_if_json(body) is not None
        return Reply(packet.http_status or 200, body, JSON if is_json else _OPAQUE)
    if packet.code is not Code.OK:
        return failure_reply(Error(packet.code, packet.message))
    return Reply(200, await bodies.to_json(packet), JSON)
