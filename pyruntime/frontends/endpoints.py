"""The endpoints that the options ask for. Each imports its own code, so one that is off is free."""

from __future__ import annotations

import contextlib
import logging
import re
from functools import partial
from typing import TYPE_CHECKING, Protocol

from pyruntime import _core
from pyruntime.frontends.listener import Listener
from pyruntime.frontends.port import Port
from pyruntime.options import Options
from pyruntime.service import Service

if TYPE_CHECKING:
    from pyruntime.frontends.http.messages import Intake
    from pyruntime.frontends.http.routing import Routes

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
    """Takes the ports, or raises PortError or ConfigError. Nothing answers until it is started."""
    endpoints = []
    with contextlib.ExitStack() as on_error:
        for address, create in (
            (options.http, _http),
            (options.grpc, _grpc),
            (options.metrics, _metrics),
            (options.sagemaker, _sagemaker),
            (options.vertex_ai, _vertex_ai),
        ):
            if address is not None:
                port = Port(address)
                on_error.callback(port.release)
                endpoints.append(create(port, options, service.for_endpoint(port.is_loopback)))
        on_error.pop_all()
    return endpoints


def _http(port: Port, options: Options, service: Service) -> Endpoint:
    from pyruntime.frontends.http.routes import inference_routes

    routes = inference_routes(service, port)
    if options.repository.graph_json is None:
        return _http_listener(port, options, service, routes, options.http_forward_pattern)
    from pyruntime.integrations.kserve.router_routes import router_listener, router_routes

    routes = router_routes(port, service, routes)
    intake = _intake(port, options, service, routes, options.http_forward_pattern)
    return router_listener(port, service, routes, intake)


def _grpc(port: Port, options: Options, service: Service) -> Endpoint:
    from pyruntime.frontends.grpc.methods import Methods

    methods = Methods(service, port.address.restrictions)
    if options.grpc_transport == "native":
        if hasattr(_core, "GrpcSession"):
            from pyruntime.frontends.grpc.native import GrpcConnection

            return Listener(port, partial(GrpcConnection, service.engine, methods, options))
        log.warning(
            "pyruntime was built without libnghttp2, so the slower grpcio serves gRPC; install "
            "libnghttp2-dev (libnghttp2-devel on Fedora) and then reinstall pyruntime"
        )
    from pyruntime.frontends.grpc.aio import AioEndpoint

    return AioEndpoint(port, service.engine, methods, options)


def _metrics(port: Port, options: Options, service: Service) -> Endpoint:
    from pyruntime.frontends.http.routes import metrics_routes

    return _http_listener(port, options, service, metrics_routes(service))


def _sagemaker(port: Port, options: Options, service: Service) -> Endpoint:
    from pyruntime.frontends.http.routes import inference_routes
    from pyruntime.integrations.sagemaker.archives import SAGEMAKER_ROOT, Archives
    from pyruntime.integrations.sagemaker.routes import SageMaker

    # Loading a folder runs its code, so other hosts may name only what SageMaker unpacked.
    root = None if options.repository.allows_upload else SAGEMAKER_ROOT
    archives = Archives(service.repository, root, takes_own=port.is_loopback)
    protocol = inference_routes(service, port)
    platform = SageMaker(options.sagemaker_config, service, protocol, archives)
    return _http_listener(port, options, service, platform.routes)


def _vertex_ai(port: Port, options: Options, service: Service) -> Endpoint:
    from pyruntime.frontends.http.routes import inference_routes, metrics_routes
    from pyruntime.integrations.vertex.routes import VertexAi

    protocol, metrics = inference_routes(service, port), metrics_routes(service)
    platform = VertexAi(options.vertex_ai_config, service, protocol, metrics)
    return _http_listener(port, options, service, platform.routes)


def _http_listener(
    port: Port,
    options: Options,
    service: Service,
    routes: Routes,
    forwarded: re.Pattern[str] | None = None,
) -> Endpoint:
    from pyruntime.frontends.http.connection import HttpConnection

    intake = _intake(port, options, service, routes, forwarded)
    return Listener(port, partial(HttpConnection, routes, intake=intake))


def _intake(
    port: Port,
    options: Options,
    service: Service,
    routes: Routes,
    forwarded: re.Pattern[str] | None = None,
) -> Intake:
    from pyruntime.frontends.http.guard import Guard
    from pyruntime.frontends.http.messages import Intake

    refusal = Guard(port, routes).refusal
    return Intake(service.engine, options.http_max_input_bytes, forwarded, refusal, service.regions)
