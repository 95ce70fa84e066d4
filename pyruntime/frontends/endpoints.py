"""The endpoints that the options ask for."""

from __future__ import annotations

import contextlib
import logging
from functools import partial
from typing import Protocol

from pyruntime import _core
from pyruntime.frontends.grpc.methods import Methods
from pyruntime.frontends.grpc.native import GrpcConnection
from pyruntime.frontends.http.connection import HttpConnection
from pyruntime.frontends.http.routes import inference_routes, metrics_routes
from pyruntime.frontends.listener import Listener
from pyruntime.frontends.port import Port
from pyruntime.options import Options
from pyruntime.service import Service

log = logging.getLogger("pyruntime")


class Endpoint(Protocol):
    port: Port

    async def start(self) -> None:
        """Begins to answer. Raises PortError."""

    async def drain(self) -> None:
        """Stops accepting, and returns once every admitted request has its answer."""

    async def close(self) -> None:
        """Drops whatever is left."""


def reserve_endpoints(options: Options, service: Service) -> list[Endpoint]:
    """Takes the ports, or raises PortError. Nothing answers until it is started."""
    with contextlib.ExitStack() as on_error:
        ports = []
        for address in (options.http, options.grpc, options.metrics):
            ports.append(Port(address))
            on_error.callback(ports[-1].release)
        http, grpc, metrics = ports
        endpoints = [
            Listener(http, partial(HttpConnection, inference_routes(service))),
            _grpc_endpoint(grpc, options.grpc_transport, service),
            Listener(metrics, partial(HttpConnection, metrics_routes(service))),
        ]
        on_error.pop_all()
    return endpoints


def _grpc_endpoint(port: Port, transport: str, service: Service) -> Endpoint:
    methods = Methods(service)
    if transport == "native":
        if hasattr(_core, "GrpcSession"):
            return Listener(port, partial(GrpcConnection, service.engine, methods))
        log.warning(
            "pyruntime was built without libnghttp2, so the slower grpcio serves gRPC; install "
            "libnghttp2-dev (libnghttp2-devel on Fedora) and then reinstall pyruntime"
        )
    from pyruntime.frontends.grpc.aio import AioEndpoint  # grpcio is slow to import

    return AioEndpoint(port, service.engine, methods)
