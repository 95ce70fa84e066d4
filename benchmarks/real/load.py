"""Sends HTTP requests that are already encoded, on loopback, and keeps the replies for later.

It shares the cores with the server, so a request costs it little more than three system calls.
"""

from __future__ import annotations

import contextlib
import gc
import re
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_PATIENCE_S = 20
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class Failure(Exception):
    """A server did not start, or gave no answer or a wrong one."""


@dataclass(frozen=True)
class Load:
    """The requests are sent in their order, over and over."""

    in_flight: int  # at most
    seconds: float = 0  # after which the pass over the requests is finished, so all count alike
    arrivals: Sequence[float] = ()  # or when each is due, in seconds, from which its latency counts


@dataclass(frozen=True)
class Timings:
    latencies: list[float]  # in seconds, in the order of sending
    seconds: float  # until the last answer

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds


def poisson(rate: float, seconds: float, seed: int = 0) -> list[float]:
    """Arrivals of a Poisson process, given their number. Other rates stretch the same gaps."""
    count = max(round(rate * seconds), 2)
    times = np.random.default_rng(seed).exponential(size=count).cumsum()
    return [float(one) for one in times * (count / rate / times[-1])]


def post(path: str, body: bytes, content_type: str, *headers: str) -> bytes:
    lines = [f"POST {path} HTTP/1.1", "Host: 127.0.0.1", f"Content-Type: {content_type}", *headers]
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode() + body


def body_of(reply: bytes) -> bytes:
    head, _, body = reply.partition(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200"):
        raise Failure(f"it answered {head.splitlines()[0]!r}: {body[:300]!r}")
    return body


class _Connection:
    __slots__ = ("began", "number", "received", "socket")

    def __init__(self, opened: socket.socket) -> None:
        self.socket, self.received = opened, b""
        self.number, self.began = 0, 0.0  # of its request


def send(port: int, requests: Sequence[bytes], load: Load) -> tuple[Timings, list[bytes]]:
    """Also returns the replies, in the order of sending."""
    latencies: list[float] = []
    replies: list[bytes] = []
    clock, arrivals = time.perf_counter, load.arrivals
    with _connected(port, load.in_flight) as (poller, connections):
        idle, sent, answered, is_done = deque(connections.values()), 0, 0, False
        start = now = clock()
        while True:
            wait_s = None
            while idle and not is_done:
                due = clock()
                if arrivals:
                    now, due = due, start + arrivals[sent]
                    if due > now:
                        wait_s = due - now
                        break
                one = idle.popleft()
                one.number, one.began = sent, due
                one.socket.sendall(requests[sent % len(requests)])
                latencies.append(0)
                replies.append(b"")
                sent += 1
                if arrivals:
                    is_done = sent == len(arrivals)
                else:
                    is_done = sent % len(requests) == 0 and due - start >= load.seconds
            if is_done and answered == sent:
                return Timings(latencies, now - start), replies

            # epoll would round a wait up to a millisecond.
            if wait_s is not None and not select.select([poller], [], [], wait_s)[0]:
                continue
            if not (events := poller.poll(_PATIENCE_S)):
                raise Failure(f"it answered nothing for {_PATIENCE_S} s")
            for descriptor, _ in events:
                one = connections[descriptor]
                if not (data := one.socket.recv(65536)):
                    raise Failure("it closed a connection")
                now = clock()
                one.received += data
                if _is_whole(one.received):
                    latencies[one.number], replies[one.number] = now - one.began, one.received
                    one.received = b""
                    answered += 1
                    idle.append(one)
                else:  # the server may hold the rest back until this part is acknowledged
                    one.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


def _is_whole(reply: bytes) -> bool:
    if (end := reply.find(b"\r\n\r\n")) < 0:
        return False
    if not (length := _LENGTH.search(reply, 0, end)):
        raise Failure(f"a reply has no Content-Length: {reply[:300]!r}")
    return len(reply) >= end + 4 + int(length[1])


@contextlib.contextmanager
def _connected(port: int, count: int) -> Iterator[tuple[select.epoll, dict[int, _Connection]]]:
    with contextlib.ExitStack() as stack:
        poller, connections = stack.enter_context(select.epoll()), {}
        for _ in range(count):
            opened = stack.enter_context(socket.create_connection(("127.0.0.1", port), _PATIENCE_S))
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Python's own timeout would cost a poll before each call.
            opened.settimeout(None)
            opened.setsockopt(
                socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _PATIENCE_S, 0)
            )
            poller.register(opened, select.EPOLLIN)
            connections[opened.fileno()] = _Connection(opened)
            time.sleep(0.001)  # or one of a server's workers accepts them all
        gc.disable()
        stack.callback(gc.enable)
        yield poller, connections
