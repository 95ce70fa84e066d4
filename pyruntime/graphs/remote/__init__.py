"""HTTP and gRPC clients for a graph's remote steps.

A call that gets no usable reply raises `Error`, as UNAVAILABLE or DEADLINE_EXCEEDED. Cancelling
its task cancels it at the remote too.
"""

from __future__ import annotations

import threading
from weakref import WeakValueDictionary

from pyruntime.graphs.remote.address import parse_url
from pyruntime.graphs.remote.grpc_service import GrpcService
from pyruntime.graphs.remote.http_service import HttpService

# So that a graph that is loaded again keeps its connections. Those belong to one thread's loop, and
# a program may embed several servers.
_services: WeakValueDictionary[object, HttpService | GrpcService] = WeakValueDictionary()


def service_at(url: str) -> HttpService | GrpcService:
    """Raises ValueError for a bad URL. It connects to nothing, and any thread may call it.

    A service needs no closing: its connections end once they have been idle for a while.
    """
    key = threading.current_thread(), url
    if (service := _services.get(key)) is None:
        address = parse_url(url)
        kind = GrpcService if address.scheme.startswith("grpc") else HttpService
        service = _services[key] = kind(address)
    return service
