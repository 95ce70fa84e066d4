"""HTTP handlers that take a request's body as a packet, whatever its format.

KServe's `:predict` and the transcript route use them. The V2 routes decode in the core instead.
"""

from __future__ import annotations

import asyncio
from codecs import BOM_UTF8
from collections.abc import Callable
from functools import partial

import msgspec

from pyruntime._core import Code, Context, Error, Packet, Transcript, forward_headers
from pyruntime.frontends.http.messages import (
    Reply,
    Request,
    error_reply,
    failure_reply,
    json_size_of,
)
from pyruntime.frontends.http.routing import Route
from pyruntime.graphs import calls, codecs, ir
from pyruntime.options.access import Api
from pyruntime.service import Service

_TRANSCRIPT_PATH = rb"/v2/trace/models/([^/?]+)(?:/versions/([^/?]+))?/infer"
_MSGPACK = b"Content-Type: application/msgpack\r\n"


class PacketRequest:
    """Runs `answer` in a task, which is cancelled if the client leaves."""

    time_limit: tuple[float, str] | None = None  # seconds, and the error of the 504 that follows
    _respond: Callable[[Reply], None] | None = None
    _task: asyncio.Task[Reply]
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, service: Service, request: Request, name: str, version: str) -> None:
        self.name, self.version = name, version
        number = service.engine.find(name, version).version
        self.target = service.catalog[name].versions[number]
        body = bytes(request.take_body()).removeprefix(BOM_UTF8)
        packet = Packet(service.engine, _context_of(request, self.target.graph)).replace(body=body)
        if request.forwarded:
            packet = forward_headers(packet, request.forwarded)
        self._packet: Packet | None = packet

    async def answer(self) -> Reply:
        raise NotImplementedError

    def take_packet(self) -> Packet:
        """Hands the packet over, so that its body is freed as soon as it has been decoded."""
        packet, self._packet = self._packet, None
        assert packet is not None
        return packet

    def start(self, respond: Callable[[Reply], None]) -> None:
        self._respond = respond
        loop = asyncio.get_running_loop()
        self._task = loop.create_task(self._answer_or_fail())
        self._task.add_done_callback(self._on_done)
        if self.time_limit is not None:
            seconds, problem = self.time_limit
            self._timer = loop.call_later(seconds, lambda: self._end(error_reply(504, problem)))

    def cancel(self) -> None:
        self._respond = None
        self._task.cancel()
        if self._timer is not None:
            self._timer.cancel()

    async def _answer_or_fail(self) -> Reply:
        try:
            return await self.answer()
        except Exception as error:
            return failure_reply(error)

    def _on_done(self, task: asyncio.Task[Reply]) -> None:
        if not task.cancelled():
            self._end(task.result())

    def _end(self, reply: Reply) -> None:
        respond = self._respond
        self.cancel()
        if respond is not None:
            respond(reply)


def _context_of(request: Request, graph: ir.Graph | None) -> Context:
    if graph is None or not graph.reads_headers:
        return Context()
    admits = graph.admits_header or (lambda name: name.startswith(b"x-"))
    return Context().replace(headers=[one for one in request.all_headers() if admits(one[0])])


class TranscriptRequest(PacketRequest):
    """Runs one request through a graph, and answers with every step's tensors.

    The body is that of `infer`. One runs at a time, to bound the copies.
    """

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
    record = partial(handler, service, asyncio.Lock())
    return [(b"POST", _TRANSCRIPT_PATH, Api.TRACE | Api.INFERENCE, record)]
