"""The routes of the model repository extension."""

from __future__ import annotations

from typing import TypeVar

import msgspec

from pyruntime._core import Code, Error
from pyruntime.frontends.http.messages import Reply, Request, json_reply
from pyruntime.repository.overrides import FILE_PREFIX
from pyruntime.repository.tasks import off_loop
from pyruntime.service import Service

_MAX_QUERY_BYTES = 64 << 10

_Body = TypeVar("_Body")


class _IndexQuery(msgspec.Struct):
    ready: bool = False


class _Order(msgspec.Struct):
    parameters: dict[str, msgspec.Raw] = {}


async def index(service: Service, request: Request) -> Reply:
    query = _decode_small(request.body, _IndexQuery, '{"ready": true}')
    return json_reply(await service.repository_index(query.ready))


async def load(service: Service, request: Request, name: str) -> Reply:
    await service.load_model(name, await off_loop(lambda: _load_parameters(request.body)))
    return Reply(200)


async def unload(service: Service, request: Request, name: str) -> Reply:
    example = '{"parameters": {"unload_dependents": true}}'
    order = _decode_small(request.body, _Order, example)
    parameters = {key: _decode(raw, object, example) for key, raw in order.parameters.items()}
    await service.unload_model(name, parameters)
    return Reply(200)


def _load_parameters(body: bytearray) -> dict[str, object]:
    order = _decode(body, _Order, 'no body, or one like {"parameters": {"config": "{...}"}}')
    return {
        key: _decode(raw, bytes, f"base64 text in {key[:200]!r}")
        if key.startswith(FILE_PREFIX)
        else _decode(raw, object, f"JSON in {key[:200]!r}")
        for key, raw in order.parameters.items()
    }


def _decode_small(body: bytearray, shape: type[_Body], example: str) -> _Body:
    expected = f"no body, or one like {example}"
    if len(body) > _MAX_QUERY_BYTES:
        raise Error(Code.INVALID_ARGUMENT, f"expected {expected}; found {len(body)} bytes")
    return _decode(body, shape, expected)


def _decode(text: bytearray | msgspec.Raw, shape: type[_Body], expected: str) -> _Body:
    try:
        return msgspec.json.decode(text or b"{}", type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Error(Code.INVALID_ARGUMENT, f"expected {expected}: {error}") from error
