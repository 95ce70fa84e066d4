"""With --graph-json, the HTTP port stands in for KServe's router."""

from __future__ import annotations

from functools import partial

from pyruntime.frontends.http.connection import TimeLimits, http_listener
from pyruntime.frontends.http.messages import Pending, Reply, Request, error_reply
from pyruntime.frontends.http.routing import Routes
from pyruntime.frontends.listener import Listener
from pyruntime.frontends.port import Port
from pyruntime.integrations.kserve.definition import InferenceGraph
from pyruntime.integrations.kserve.v1_routes import PredictRequest
from pyruntime.options.access import API_NAMES, Api
from pyruntime.options.fields import GRAPH_JSON_NAME, Options
from pyruntime.service import Service

# KServe's clients address a router as they would a model, by a name that it never learns.
_MODEL = rb"/v[12]/models/([^/?]+?)(?:/versions/[^/?]+)?(?::predict|:explain|/infer|/generate)"
# Every caller of the graph reaches the router's port, so these are off until they have a key.
_CONTROL = Api.MODEL_REPOSITORY | Api.SHARED_MEMORY | Api.TRACE | Api.LOGGING


def router_listener(port: Port, options: Options, service: Service, protocol: Routes) -> Listener:
    def time_limits() -> TimeLimits:
        graph = service.repository.definition_of(GRAPH_JSON_NAME)
        if not isinstance(graph, InferenceGraph):
            return TimeLimits()
        return TimeLimits(graph.spec.timeouts.server_read, graph.spec.timeouts.server_idle)

    routes = _router_routes(port, service, protocol)
    return http_listener(port, options, service, routes, options.http_forward_pattern, time_limits)


def _router_routes(port: Port, service: Service, protocol: Routes) -> Routes:
    graph = partial(PredictRequest, service, name=GRAPH_JSON_NAME, version="")
    closed = _CONTROL
    for restriction in port.address.restrictions:
        closed &= ~restriction.apis

    async def ready(_: Request) -> Reply:
        if await service.is_model_ready(GRAPH_JSON_NAME, ""):
            return Reply(200)
        return error_reply(503, "the graph is not ready")

    def to_model(request: Request, name: str) -> Reply | Pending:
        return protocol.handle(request) if name in service.catalog else graph(request)

    def to_any(request: Request) -> Reply | Pending:
        return to_protocol(request) if protocol.has(request) else graph(request)

    def to_protocol(request: Request) -> Reply | Pending:
        api = protocol.api_of(request)
        if isinstance(api, Reply) or not api & closed:
            return protocol.handle(request)
        names = ",".join(name for name, one in API_NAMES.items() if one & api & closed)
        problem = "with --graph-json, this route is off unless it has a key"
        return error_reply(403, f"{problem}; give --http-restricted-api={names}:KEY=VALUE")

    def api_of_any(request: Request) -> Api | Reply:
        return protocol.api_of(request) if protocol.has(request) else Api.INFERENCE

    return Routes(
        *((method, b"/readyz", Api.HEALTH, ready) for method in (b"GET", b"HEAD", b"POST")),
        (b"POST", _MODEL, Api.INFERENCE, to_model),
        (b"POST", b"[^?]*", api_of_any, to_any),
        (b"GET", b"[^?]*", protocol.api_of, to_protocol),
    )
