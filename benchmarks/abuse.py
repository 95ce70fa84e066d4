"""Clients that ask too much or read too little, and the models that they do it to."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import socket
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.synchronize import Event
from pathlib import Path

import grpc
import numpy as np
from workloads import (
    INFER_PATH,
    STREAM_PATH,
    TENSORS,
    infer_request,
    write_chains,
    write_expression,
)

Ports = Mapping[str, int]

LARGE = 2 << 20  # floats
_FLOOD_PER_S = 160
_FLOODERS = 128
_LONGEST_S = 600
_HEALTH = b"GET /v2/health/live HTTP/1.1\r\n\r\n"


def write_models(root: Path) -> Path:
    write_expression(root, "quiet", "x + 1")
    write_expression(root, "slow", "__import__('time').sleep(0.1) or x[:16].copy()")
    write_expression(root, "widen", f"np.full({LARGE}, x[0])")
    write_expression(root, "resize", "np.full(int(x[0]), x[0])")
    write_chains(root, {"swelling": ["widen", "slow"], "varying": ["resize", "slow"]}, TENSORS)
    return root


def http_request(model: str, floats: int, is_binary: bool = True) -> bytes:
    tensor: dict[str, object] = {"name": "X", "datatype": "FP32", "shape": [floats]}
    size = 4 * floats if is_binary else 0
    tensor |= {"parameters": {"binary_data_size": size}} if is_binary else {"data": [0.5] * floats}
    message = {"inputs": [tensor], "parameters": {"binary_data_output": is_binary}}
    text = json.dumps(message, separators=(",", ":"))
    head = (
        f"POST /v2/models/{model}/infer HTTP/1.1\r\nContent-Length: {len(text) + size}\r\n"
        f"Inference-Header-Content-Length: {len(text)}\r\n\r\n"
    )
    return (head + text).encode() + bytes(size)


def grpc_channel(ports: Ports) -> grpc.aio.Channel:
    """With a connection of its own."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    return grpc.aio.insecure_channel(f"127.0.0.1:{ports['grpc']}", options)


async def http_caller(ports: Ports, request: bytes) -> Callable[[], Awaitable[None]]:
    """It sends from the request itself, where a stream writer would keep a copy of it."""
    loop = asyncio.get_running_loop()
    connection = socket.create_connection(("127.0.0.1", ports["http"]))
    connection.setblocking(False)

    async def call() -> None:
        await loop.sock_sendall(connection, request)
        head, _, body = (await loop.sock_recv(connection, 1 << 16)).partition(b"\r\n\r\n")
        left = int(head.partition(b"Content-Length:")[2].split()[0]) - len(body)
        while left:
            piece = await loop.sock_recv(connection, min(left, 1 << 20))
            assert piece, "the server closed the connection"
            left -= len(piece)

    return call


def grpc_caller(channel: grpc.aio.Channel, message: bytes) -> Callable[[], Awaitable[None]]:
    infer = channel.unary_unary(INFER_PATH)

    async def call() -> None:
        try:
            await infer(message)
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.UNAVAILABLE:
                raise

    return call


async def _flood(callers: list[Callable[[], Awaitable[None]]]) -> None:
    """Each request takes the next of the evenly spaced times, unless every caller is busy."""
    loop = asyncio.get_running_loop()
    times = itertools.count(loop.time(), 1 / _FLOOD_PER_S)

    async def keep_calling(call: Callable[[], Awaitable[None]]) -> None:
        for due in times:
            await asyncio.sleep(due - loop.time())
            await call()

    await asyncio.gather(*map(keep_calling, callers))


async def _flood_grpc(model: str, floats: int, ports: Ports) -> None:
    message = infer_request(model, np.zeros(floats)).SerializeToString()
    channels = [grpc_channel(ports) for _ in range(16)]
    await _flood([grpc_caller(channels[n % 16], message) for n in range(_FLOODERS)])


async def _grow_suddenly(ports: Ports) -> None:
    """The graph has seen only requests that stay small."""
    channel = grpc_channel(ports)
    small, growing = (
        grpc_caller(channel, infer_request("varying", [floats]).SerializeToString())
        for floats in (16, LARGE)
    )
    await small()
    await asyncio.gather(*(growing() for _ in range(256)))
    await asyncio.Event().wait()


async def _flood_http(is_binary: bool, ports: Ports) -> None:
    request = http_request("slow", LARGE, is_binary)
    await _flood([await http_caller(ports, request) for _ in range(_FLOODERS)])


async def _hang(count: int, endpoint: str, sent: bytes, ports: Ports) -> None:
    """Connections that send this much, and then neither send nor read."""
    with contextlib.ExitStack() as held:
        for _ in range(count):
            address = "127.0.0.1", ports[endpoint]
            held.enter_context(socket.create_connection(address)).sendall(sent)
        await asyncio.Event().wait()


async def _idle(ports: Ports) -> None:
    await asyncio.gather(_hang(1000, "http", b"", ports), _hang(1000, "grpc", b"", ports))


async def _pipeline(ports: Ports) -> None:
    async def one(requests: bytes) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", ports["http"])

        async def send() -> None:
            while True:
                writer.write(requests)
                await writer.drain()
                await asyncio.sleep(0)

        sending = asyncio.create_task(send())
        while not sending.done() and await reader.read(1 << 20):
            pass

    kinds = _HEALTH * 10_000, http_request("slow", 16) * 1000
    await asyncio.gather(*(one(kinds[n % 2]) for n in range(16)))


async def _leave_stream_unread(ports: Ports) -> None:
    """It comes back on a new connection twice a second, and leaves the old ones open."""
    message = infer_request("widen", [1]).SerializeToString()
    streams = []
    while True:
        channel = grpc_channel(ports)
        streams.append((channel, stream := channel.stream_stream(STREAM_PATH)()))
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            for _ in range(192):
                await stream.write(message)
        await asyncio.sleep(0.5)


@dataclass(frozen=True)
class Abuse:
    clients: Callable[[Ports], Awaitable[None]]
    quiet_model: str = "quiet"  # what a well-behaved client calls meanwhile

    def run(self, ports: Ports, has_begun: Event) -> None:
        """Until its process is killed."""
        has_begun.set()
        asyncio.run(asyncio.wait_for(self.clients(ports), _LONGEST_S))


ABUSES = {
    "Flood over gRPC": Abuse(partial(_flood_grpc, "slow", LARGE)),
    "Flood over HTTP, binary": Abuse(partial(_flood_http, True)),
    "Flood over HTTP, JSON": Abuse(partial(_flood_http, False)),
    "Flood of 8 MB between steps": Abuse(partial(_flood_grpc, "swelling", 16)),
    "Sudden growth between steps": Abuse(_grow_suddenly),
    "200 unread answers of 8 MB": Abuse(partial(_hang, 200, "http", http_request("widen", 1))),
    "200 stalled senders": Abuse(partial(_hang, 200, "http", http_request("slow", LARGE)[:9999])),
    "Pipelined requests": Abuse(_pipeline),
    "Unread streams of the quiet client's model": Abuse(_leave_stream_unread, "widen"),
    "1,000 idle connections to each port": Abuse(_idle),
}
