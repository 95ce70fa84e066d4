"""Calls a model or a graph with a packet, from Python code on the event loop."""

from __future__ import annotations

import asyncio

from pyruntime._core import Packet, PacketCall, Reservation, Transcript


async def call(
    name: str,
    version: str,
    packet: Packet,
    timeout_s: float | None = None,
    http_trace: tuple[bytes, bytes] | None = None,
    transcript: Transcript | None = None,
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

    timeout_us = None if timeout_s is None else max(0, int(timeout_s * 1e6))
    open_call = PacketCall(
        name, version, packet, timeout_us, on_done, http_trace, transcript, reservation
    )
    try:
        return await answer
    finally:
        open_call.cancel()  # this also tells workers which blocks have been freed
