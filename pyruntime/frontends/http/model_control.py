"""The routes of the model repository extension."""

from __future__ import annotations

from functools import partial

import msgspec

from pyruntime.common.tasks import off_loop
from pyruntime.frontends.http.json_bodies import decode, decode_small
from pyruntime.frontends.http.messages import Reply, Request, json_reply
from pyruntime.frontends.http.routing import Route
from pyruntime.options.access import Api
from pyruntime.repository.sources.overrides import FILE_PREFIX
from pyruntime.service import Service

_REPOSITORY = rb"/v2/repository(?:/[^/?]+)?"
_MODEL = _REPOSITORY + rb"/models/([^/?]+)"


class _IndexQuery(msgspec.Struct):
    ready: bool = False


class _ControlBody(msgspec.Struct):
    parameters: dict[str, msgspec.Raw] = {}


def repository_routes(service: Service) -> list[Route]:
    return [
        (b"POST", _REPOSITORY + b"/index", Api.MODEL_REPOSITORY, partial(_index, service)),
        (b"POST", _MODEL + b"/load", Api.MODEL_REPOSITORY, partial(_load, service)),
        (b"POST", _MODEL + b"/unload", Api.MODEL_REPOSITORY, partial(_unload, service)),
    ]


async def _index(service: Service, request: Request) -> Reply:
    query = decode_small(request.body, _IndexQuery, 'no body, or one like {"ready": true}')
    return json_reply(await service.repository_index(query.ready))


async def _load(service: Service, request: Request, name: str) -> Reply:
    await service.load_model(name, await off_loop(_load_parameters, request.body))
    return Reply(200)


async def _unload(service: Service, request: Request, name: str) -> Reply:
    example = '{"parameters": {"unload_dependents": true}}'
    control = decode_small(request.body, _ControlBody, f"no body, or one like {example}")
    parameters = {key: decode(raw, object, example) for key, raw in control.parameters.items()}
    await service.unload_model(name, parameters)
    return Reply(200)


def _load_parameters(body: bytearray) -> dict[str, object]:
    control = decode(body, _ControlBody, 'no body, or one like {"parameters": {"config": "{...}"}}')
    return {
        key: decode(raw, bytes, f"base64 text in {key[:200]!r}")
        if key.startswith(FILE_PREFIX)
        else decode(raw, object, f"JSON in {key[:200]!r}")
        for key, raw in control.parameters.items()
    }
