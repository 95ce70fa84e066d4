"""The routes of the inference port and of the metrics port."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec

from pyruntime._core import Code, Error
from pyruntime.common.tasks import off_loop
from pyruntime.config.read import to_dict
from pyruntime.frontends.http.generate import GenerateHandler, GenerateStreamHandler
from pyruntime.frontends.http.infer import InferHandler
from pyruntime.frontends.http.messages import (
    Body,
    Reply,
    Request,
    check_seldon_model,
    error_reply,
    json_reply,
)
from pyruntime.frontends.http.packet_request import transcript_routes
from pyruntime.frontends.http.routing import Route, Routes
from pyruntime.frontends.shared_memory import SharedMemory
from pyruntime.options.access import Api
from pyruntime.repository.sources.overrides import FILE_PREFIX
from pyruntime.service import Service
from pyruntime.telemetry import logs
from pyruntime.telemetry.metrics.collector import CONTENT_TYPE

_MODEL = rb"/v2/models/([^/?]+)(?:/versions/([^/?]+))?"

_REPOSITORY = rb"/v2/repository(?:/[^/?]+)?"
_IN_REPOSITORY = _REPOSITORY + rb"/models/([^/?]+)"

_SYSTEM = b"/v2/systemsharedmemory"
_CUDA = b"/v2/cudasharedmemory"
_REGION = rb"/region/([^/?]+)"
_ANY_REGION = b"(?:%b)?" % _REGION

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

_TRACE = rb"/v2(?:/models/([^/?]+))?/trace/setting"

_MAX_SMALL_BYTES = 64 << 10

_Shape = TypeVar("_Shape")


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
        *_log_and_trace_routes(service),
        *transcript_routes(service),
        *_shared_memory_routes(service),
        *_repository_routes(service),
    )


def metrics_routes(service: Service) -> Routes:
    def scrape(_: Request) -> Reply:
        return Reply(200, service.metrics(), b"Content-Type: %b\r\n" % CONTENT_TYPE)

    return Routes((b"GET", b"/metrics/?", Api.STATISTICS, scrape))


class _IndexQuery(msgspec.Struct):
    ready: bool = False


class _ControlBody(msgspec.Struct):
    parameters: dict[str, msgspec.Raw] = {}


def _repository_routes(service: Service) -> list[Route]:
    async def index(request: Request) -> Reply:
        query = decode_small(request.body, _IndexQuery, 'no body, or one like {"ready": true}')
        return json_reply(await service.repository_index(query.ready))

    async def load(request: Request, name: str) -> Reply:
        await service.load_model(name, await off_loop(_load_parameters, request.body))
        return Reply(200)

    async def unload(request: Request, name: str) -> Reply:
        example = '{"parameters": {"unload_dependents": true}}'
        control = decode_small(request.body, _ControlBody, f"no body, or one like {example}")
        parameters = {key: _decode(raw, object, example) for key, raw in control.parameters.items()}
        await service.unload_model(name, parameters)
        return Reply(200)

    return [
        (b"POST", _REPOSITORY + b"/index", Api.MODEL_REPOSITORY, index),
        (b"POST", _IN_REPOSITORY + b"/load", Api.MODEL_REPOSITORY, load),
        (b"POST", _IN_REPOSITORY + b"/unload", Api.MODEL_REPOSITORY, unload),
    ]


def _load_parameters(body: Body) -> dict[str, object]:
    example = '{"parameters": {"config": "{...}"}}'
    control = _decode(body, _ControlBody, f"no body, or one like {example}")
    return {
        key: _decode(raw, bytes, f"base64 text in {key[:200]!r}")
        if key.startswith(FILE_PREFIX)
        else _decode(raw, object, f"JSON in {key[:200]!r}")
        for key, raw in control.parameters.items()
    }


class _Registration(msgspec.Struct):
    key: str
    byte_size: _Size
    offset: _Size = 0


class _Handle(msgspec.Struct):
    b64: bytes


class _CudaRegistration(msgspec.Struct):
    raw_handle: _Handle
    device_id: int
    byte_size: _Size


def _shared_memory_routes(service: Service) -> list[Route]:
    def memory(request: Request) -> SharedMemory:
        return SharedMemory(service, request.regions)

    def register_system(request: Request, name: str) -> Reply:
        expected = 'a region such as {"key": "/input", "offset": 0, "byte_size": 64}'
        region = decode_small(request.body, _Registration, expected)
        memory(request).register_system(name, region.key, region.offset, region.byte_size)
        return Reply(200)

    async def register_cuda(request: Request, name: str) -> Reply:
        example = '{"raw_handle": {"b64": "..."}, "device_id": 0, "byte_size": 64}'
        region = decode_small(request.body, _CudaRegistration, f"a region such as {example}")
        handle = region.raw_handle.b64
        await memory(request).register_cuda(name, handle, region.device_id, region.byte_size)
        return Reply(200)

    def unregister_system(request: Request, name: str) -> Reply:
        memory(request).unregister_system(name)
        return Reply(200)

    async def unregister_cuda(request: Request, name: str) -> Reply:
        await memory(request).unregister_cuda(name)
        return Reply(200)

    def system_status(request: Request, name: str) -> Reply:
        return json_reply(memory(request).system_status(name))

    def cuda_status(request: Request, name: str) -> Reply:
        return json_reply(memory(request).cuda_status(name))

    return [
        (b"POST", _SYSTEM + _REGION + b"/register", Api.SHARED_MEMORY, register_system),
        (b"POST", _SYSTEM + _ANY_REGION + b"/unregister", Api.SHARED_MEMORY, unregister_system),
        (b"GET", _SYSTEM + _ANY_REGION + b"/status", Api.SHARED_MEMORY, system_status),
        (b"POST", _CUDA + _REGION + b"/register", Api.SHARED_MEMORY, register_cuda),
        (b"POST", _CUDA + _ANY_REGION + b"/unregister", Api.SHARED_MEMORY, unregister_cuda),
        (b"GET", _CUDA + _ANY_REGION + b"/status", Api.SHARED_MEMORY, cuda_status),
    ]


def _log_and_trace_routes(service: Service) -> list[Route]:
    def update_log(request: Request) -> Reply:
        expected = 'log settings such as {"log_verbose_level": 1}'
        changes = decode_small(request.body, dict[str, Any], expected)
        return json_reply(logs.update_settings(changes))

    def update_trace(request: Request, model: str) -> Reply:
        expected = 'trace settings such as {"trace_rate": "100"}'
        changes = decode_small(request.body, dict[str, Any], expected)
        return json_reply(service.trace_settings(model, changes))

    return [
        (b"GET", b"/v2/logging", Api.LOGGING, lambda _: json_reply(logs.update_settings({}))),
        (b"POST", b"/v2/logging", Api.LOGGING, update_log),
        (b"GET", _TRACE, Api.TRACE, lambda _, model: json_reply(service.trace_settings(model, {}))),
        (b"POST", _TRACE, Api.TRACE, update_trace),
    ]


def _decode(text: Body | msgspec.Raw, shape: type[_Shape], expected: str) -> _Shape:
    """`expected` describes a good body, for errors. No text at all reads as an empty object."""
    try:
        return msgspec.json.decode(text or b"{}", type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Error(Code.INVALID_ARGUMENT, f"expected {expected}: {error}") from error


def decode_small(body: Body, shape: type[_Shape], expected: str) -> _Shape:
    if len(body) > _MAX_SMALL_BYTES:
        raise Error(Code.INVALID_ARGUMENT, f"expected {expected}; found {len(body)} bytes")
    return _decode(body, shape, expected)
