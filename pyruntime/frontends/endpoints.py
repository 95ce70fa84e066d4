"""Creates the endpoints that the options ask for. Each imports its code only if it is enabled."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol

from pyruntime import _core
from pyruntime.frontends.listener import Listener
from pyruntime.frontends.port import Port
from pyruntime.options.fields import Address, Options
from pyruntime.service import Service

if TYPE_CHECKING:
    from pyruntime.frontends.http.routing import Route, Routes

log = logging.getLogger("pyruntime")


class Endpoint(Protocol):
    port: Port

    async def start(self) -> None:
        """Begins to serve. Raises PortError."""

    async def drain(self) -> None:
        """Stops accepting, and returns once every admitted request has been answered."""

    async def close(self) -> None:
        """Drops whatever is left."""


class EndpointPlugin(Protocol):
    """The part of `plugins.Plugin` that adds routes and endpoints."""

    def routes(self, service: Service, port: Port) -> Iterable[Route]: ...

    def address(self) -> Address | None: ...

    def endpoint(self, port: Port, service: Service, protocol: Routes) -> Endpoint: ...


def reserve_endpoints(
    options: Options, service: Service, plugins: Sequence[EndpointPlugin]
) -> list[Endpoint]:
    """Binds the ports, or raises PortError or ConfigError. None serves until it is started."""
    factories: dict[Address | None, Callable[[Port, Options, Service], Endpoint]] = {
        options.http: partial(_http, plugins, None),
        options.grpc: _grpc,
        options.metrics: _metrics,
    }
    factories |= {plugin.address(): partial(_http, plugins, plugin) for plugin in plugins}
    endpoints = []
    with contextlib.ExitStack() as on_error:
        for address, create in factories.items():
            if address is not None:
                port = Port(address)
                on_error.callback(port.release)
                endpoints.append(create(port, options, service.for_endpoint(port.is_loopback)))
        on_error.pop_all()
    return endpoints


def _http(
    plugins: Sequence[EndpointPlugin],
    owner: EndpointPlugin | None,
    port: Port,
    options: Options,
    service: Service,
) -> Endpoint:
    from pyruntime.frontends.http.connection import http_listener
    from pyruntime.frontends.http.routes import inference_routes

    routes = inference_routes(service, [r for one in plugins for r in one.routes(service, port)])
    if owner is not None:
        return owner.endpoint(port, service, routes)
    return http_listener(port, options, service, routes, options.http_forward_pattern)


def _grpc(port: Port, options: Options, service: Service) -> Endpoint:
    from pyruntime.frontends.grpc.methods import Methods

    methods = Methods(service, port.address.restrictions, options.grpc_forward_pattern)
    if options.grpc_transport == "native":
        if hasattr(_core, "GrpcSession"):
            from pyruntime.frontends.grpc.native import GrpcConnection

            return Listener(port, partial(GrpcConnection, methods, options))
        log.warning(
            "pyruntime was built without libnghttp2, so the slower grpcio serves gRPC; install "
            "libnghttp2-dev (libnghttp2-devel on Fedora) and then reinstall pyruntime"
        )
    from pyruntime.frontends.grpc.grpcio import GrpcioEndpoint

    return GrpcioEndpoint(port, methods, options)


def _metrics(port: Port, options: Options, service: Service) -> Endpoint:
    from pyruntime.frontends.http.connection import http_listener
    from pyruntime.frontends.http.routes import metrics_routes

    return http_listener(port, options, service, metrics_routes(service))
