"""The routes of the inference port and of the metrics port."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from pyruntime.config.read import to_dict
from pyruntime.frontends.http.extensions import (
    log_and_trace_routes,
    repository_routes,
    shared_memory_routes,
)
from pyruntime.frontends.http.generate import GenerateHandler, GenerateStreamHandler
from pyruntime.frontends.http.infer import InferHandler
from pyruntime.frontends.http.messages import (
    Reply,
    Request,
    check_seldon_model,
    error_reply,
    json_reply,
)
from pyruntime.frontends.http.routing import Route, Routes
from pyruntime.frontends.http.transcript import transcript_routes
from pyruntime.options.access import Api
from pyruntime.service import Service
from pyruntime.telemetry.metrics.collector import CONTENT_TYPE

_MODEL = rb"/v2/models/([^/?]+)(?:/versions/([^/?]+))?"


def inference_routes(service: Service, plugin_routes: Iterable[Route]) -> Routes:
    async def server_ready(_: Request) -> Reply:
        return Reply(200 if await service.is_ready() else 400)

    async def model_ready(request: Request, name: str, version: str) -> Reply:
        check_seldon_model(request, name)
        if await service.is_model_ready(name, version):
            return Reply(200)
        return error_reply(400, "Model version not ready")

    def model_metadata(request: Request, name: str, version: str) -> Reply:
        check_seldon_model(request, name)
        return json_reply(service.model_metadata(name, version))

    def model_config(_: Request, name: str, version: str) -> Reply:
        return json_reply(to_dict(service.model_config(name, version)))

    def model_graph(_: Request, name: str, version: str) -> Reply:
        return json_reply(service.model_graph(name, version))

    def statistics(_: Request, name: str = "", version: str = "") -> Reply:
        return json_reply(service.statistics(name, version))

    infer = partial(InferHandler, service.engine)
    generate_stream = partial(GenerateStreamHandler, service.engine)
    return Routes(
        (b"POST", _MODEL + b"/infer", Api.INFERENCE, infer),
        (b"POST", _MODEL + b"/generate", Api.INFERENCE, partial(GenerateHandler, service.engine)),
        (b"POST", _MODEL + b"/generate_stream", Api.INFERENCE, generate_stream),
        (b"GET", b"/v2/health/live", Api.HEALTH, lambda _: Reply(200)),
        (b"GET", b"/v2/health/ready", Api.HEALTH, server_ready),
        (b"GET", b"/v2", Api.METADATA, lambda _: json_reply(service.server_metadata())),
        (b"GET", b"/v2/models/stats", Api.STATISTICS, statistics),
        (b"GET", _MODEL, Api.METADATA, model_metadata),
        (b"GET", _MODEL + b"/ready", Api.HEALTH, model_ready),
        (b"GET", _MODEL + b"/config", Api.MODEL_CONFIG, model_config),
        (b"GET", _MODEL + b"/graph", Api.MODEL_CONFIG, model_graph),
        (b"GET", _MODEL + b"/stats", Api.STATISTICS, statistics),
        *plugin_routes,
        *log_and_trace_routes(service),
        *transcript_routes(service),
        *shared_memory_routes(service),
        *repository_routes(service),
    )


def metrics_routes(service: Service) -> Routes:
    def scrape(_: Request) -> Reply:
        return Reply(200, service.metrics(), b"Content-Type: %b\r\n" % CONTENT_TYPE)

    return Routes((b"GET", b"/metrics/?", Api.STATISTICS, scrape))
