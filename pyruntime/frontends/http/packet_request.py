"""The base class of HTTP handlers that take a request's body as a packet, whatever its format.

The transcript route and KServe's `:predict` use it. The V2 routes decode in the core instead.
"""

from __future__ import annotations

import asyncio
import codecs
from collections.abc import Callable

from pyruntime._core import Context, Packet, forward_headers
from pyruntime.frontends.http.messages import Reply, Request, error_reply, failure_reply
from pyruntime.graphs import ir
from pyruntime.service import Service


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
        body, request.body = bytes(request.body).removeprefix(codecs.BOM_UTF8), bytearray()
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
