"""Runs the callbacks of a graph's callback nodes on the loop."""

from __future__ import annotations

import asyncio
import logging
from functools import partial

from pyruntime._core import CallbackModel, Code, Engine, Error, Packet
from pyruntime.config.errors import as_utf8
from pyruntime.graphs import ir

log = logging.getLogger("pyruntime")


def native_host(engine: Engine, node: ir.Host) -> CallbackModel:
    callbacks = _Callbacks(node)
    return CallbackModel(engine, node.label, callbacks.start, callbacks.cancel)


class _Callbacks:
    """Refers to its host only during a call, since the collector could not break that cycle."""

    def __init__(self, node: ir.Host) -> None:
        self._node = node
        self._running: dict[int, asyncio.Future[ir.Outcome]] = {}

    def start(
        self, host: CallbackModel, call: int, packet: Packet, timeout_s: float | None
    ) -> None:
        try:
            outcome = self._node.callback(packet, timeout_s)
        except Exception as error:
            self._fail(host, call, error)
            return
        if isinstance(outcome, tuple):
            host.finish(call, *outcome)
        else:
            self._running[call] = asyncio.ensure_future(outcome)
            self._running[call].add_done_callback(partial(self._on_end, host, call))

    def cancel(self, call: int) -> None:
        if running := self._running.get(call):
            running.cancel()

    def _on_end(self, host: CallbackModel, call: int, running: asyncio.Future[ir.Outcome]) -> None:
        del self._running[call]
        if running.cancelled():
            host.fail(call, Code.CANCELLED, "it was cancelled")
        elif error := running.exception():
            self._fail(host, call, error)
        else:
            host.finish(call, *running.result())

    def _fail(self, host: CallbackModel, call: int, error: BaseException) -> None:
        if isinstance(error, Error):
            code, message = error.args
        else:
            log.error("step %r of a graph failed", self._node.label, exc_info=error)
            code, message = Code.INTERNAL, f"{type(error).__name__}: {error}"
        host.fail(call, code, as_utf8(message))
