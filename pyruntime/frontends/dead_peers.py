"""Notices a client whose host has vanished, from what TCP knows of it.

TCP_USER_TIMEOUT would do that alone, but it also ends a live client that pauses its reading.
"""

from __future__ import annotations

import socket
import struct

SILENCE_S = 20  # how long a client's host may acknowledge nothing

_PROBE_AFTER_S = 10
_PROBES = 5
_TCP_INFO = struct.Struct("2x B B 52x I")  # tcpi_retransmits, tcpi_probes, tcpi_last_ack_recv


def probe_when_idle(listening: socket.socket) -> None:
    """The kernel then ends a connection that is idle and gone. Accepted sockets inherit this."""
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, _PROBE_AFTER_S),
        (socket.TCP_KEEPINTVL, (SILENCE_S - _PROBE_AFTER_S) // _PROBES),
        (socket.TCP_KEEPCNT, _PROBES),
    ):
        listening.setsockopt(socket.IPPROTO_TCP, option, value)


def has_vanished(connection: socket.socket, silence_s: float) -> bool:
    """For a connection with unacknowledged bytes, which the kernel would resend for 15 minutes."""
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmits, probes, silent_ms = _TCP_INFO.unpack(info)
    return bool(max(retransmits, probes) > 2 and silent_ms > silence_s * 1000)
