"""Calls between Python on the event loop and the core, in both directions: `call` awaits a model
or a graph, and a callback model runs the function of a graph's CallbackNode when the core asks.
"""

from __future__ import annotations

import asyncio
import logging
from functools import partial

from pyruntime import _core
from pyruntime._core import CallbackModel, Code, Engine, Error, Packet, Reservation
from pyruntime.config.errors import as_utf8
from pyruntime.graphs import ir

log = logging.getLogger("pyruntime")


async def call(
    name: str,
    version: str,
    packet: Packet,
    http_trace: tuple[bytes, bytes] | None = None,
    transcript: _core.Transcript | None = None,
    reservation: Reservation | None = None,
) -> Packet:
    """A failure is a packet too. Raises Error if there is no such model, or it is decoupled.

    For an HTTP client's call, `http_trace` is its `traceparent` and `tracestate`, or empty texts.
    Only such a call is refused for overload. The call takes over `reservation`.
    """
    answer: asyncio.Future[Packet] = asyncio.get_running_loop().create_future()

    def on_done(response: Packet) -> None:
        if not answer.cancelled():
            answer.set_result(response)

    try:
        open_call = _core.PacketCall(
            name, version, packet, on_done, http_trace, transcript, reservation
        )
    except Error:
        packet.engine.run_pass()  # a refusal can end a sequence that a drain is waiting for
        raise
    try:
        return await answer
    finally:
        open_call.cancel()  # this also tells workers which blocks have been freed


def make_callback_model(engine: Engine, node: ir.CallbackNode) -> CallbackModel:
    runner = _CallbackRunner(node)
    return CallbackModel(engine, node.label, runner.start, runner.cancel)


class _CallbackRunner:
    """It keeps no reference to its model: the garbage collector could not break that cycle."""

    def __init__(self, node: ir.CallbackNode) -> None:
        self._node = node
        self._futures: dict[int, asyncio.Future[ir.Outcome]] = {}

    def start(
        self, model: CallbackModel, call: int, packet: Packet, timeout_s: float | None
    ) -> None:
        node = self._node
        try:
            outcome = node.callback(packet, timeout_s) if node.is_timed else node.callback(packet)
        except Exception as error:
            self._fail(model, call, error)
            return
        if isinstance(outcome, tuple):
            model.finish(call, *outcome)
        else:
            self._futures[call] = asyncio.ensure_future(outcome)
            self._futures[call].add_done_callback(partial(self._on_end, model, call))

    def cancel(self, call: int) -> None:
        if future := self._futures.get(call):
            future.cancel()

    def _on_end(self, model: CallbackModel, call: int, future: asyncio.Future[ir.Outcome]) -> None:
        del self._futures[call]
        if future.cancelled():
            model.fail(call, Code.CANCELLED, "it was cancelled")
        elif error := future.exception():
            self._fail(model, call, error)
        else:
            model.finish(call, *future.result())

    def _fail(self, model: CallbackModel, call: int, error: BaseException) -> None:
        if isinstance(error, Error):
            code, message = error.args
        else:
            log.error("step %r of a graph failed", self._node.label, exc_info=error)
            code, message = Code.INTERNAL, f"{type(error).__name__}: {error}"
        error.__traceback__ = None  # its frames hold the packet, and may be in a cycle
        model.fail(call, code, as_utf8(message))
