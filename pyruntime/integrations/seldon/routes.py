"""Seldon's routes for pipelines, and the results that no caller waited for."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from urllib.parse import parse_qsl

import msgspec

from pyruntime._core import Code, Engine, Error
from pyruntime.frontends.http.infer import InferHandler
from pyruntime.frontends.http.messages import (
    Pending,
    Reply,
    Request,
    check_seldon_model,
    error_reply,
    json_reply,
)
from pyruntime.frontends.http.routing import Route
from pyruntime.frontends.port import Port
from pyruntime.graphs import codecs
from pyruntime.integrations.seldon.results import Result, Results
from pyruntime.options.access import Api
from pyruntime.service import Service

_PIPELINE = rb"/v2/pipelines/([^/?]+)"
_SERVER_ID = re.compile("[0-9a-f]{32}")
_MAX_PAGE = 1000
_MAX_PAGE_BYTES = 4 << 20  # a page ends with the result that takes it past this


class _Query(msgspec.Struct, forbid_unknown_fields=True):
    request_id: str | None = None
    step: str | None = None
    after: int = 0
    limit: int = 100


def pipeline_routes(service: Service, port: Port, results: Results | None) -> list[Route]:
    has_results_key = port.address.has_key(Api.PIPELINE_RESULTS)

    def find_results(name: str, query: _Query) -> Iterator[Result]:
        _require_pipeline(service, name)
        if results is None:
            raise Error(Code.UNSUPPORTED, "no results are kept: --pipeline-results-count is 0")
        return results.find(name, query.step, query.after)

    def chosen(request: Request, name: str) -> str:
        check_seldon_model(request, name)
        _require_pipeline(service, name)
        return name

    def infer(request: Request, name: str) -> Pending:
        return InferHandler(service.engine, request, chosen(request, name), "")

    async def ready(request: Request, name: str) -> Reply:
        name = chosen(request, name)
        if await service.is_model_ready(name, ""):
            return Reply(200)
        return error_reply(424, f"pipeline {name!r} is not ready: one of its steps is not")

    def metadata(request: Request, name: str) -> Reply:
        return json_reply(service.model_metadata(chosen(request, name), ""))

    async def own_results(request: Request, name: str) -> Reply:
        query = _read_query(request.url)
        found = find_results(name, query)
        if not _SERVER_ID.fullmatch(query.request_id or ""):
            return error_reply(
                403,
                "request_id must be the header Pyruntime-Request-Id of the request's reply; "
                f"every caller's results are at /v2/pipelines/{name}/results/all, with a key",
            )
        return await page((one for one in found if one.owner == query.request_id), query.limit)

    async def all_results(request: Request, name: str) -> Reply:
        if not has_results_key:
            return error_reply(
                403,
                "every caller's results can be read only with a key; start the server with "
                "--http-restricted-api=pipeline-results:KEY=VALUE",
            )
        query = _read_query(request.url)
        found = find_results(name, query)
        if wanted := query.request_id:
            found = (one for one in found if wanted in (one.owner, one.request_id, one.id))
        return await page(found, query.limit)

    async def page(found: Iterator[Result], limit: int) -> Reply:
        listed = list(_within_bytes(itertools.islice(found, limit)))
        return json_reply({"results": [await _entry(service.engine, one) for one in listed]})

    return [
        (b"POST", _PIPELINE + b"/infer", Api.INFERENCE, infer),
        (b"GET", _PIPELINE + b"/ready", Api.HEALTH, ready),
        (b"HEAD", _PIPELINE + b"/ready", Api.HEALTH, ready),
        (b"GET", _PIPELINE + b"/results", Api.INFERENCE, own_results),
        (b"GET", _PIPELINE + b"/results/all", Api.PIPELINE_RESULTS, all_results),
        (b"GET", _PIPELINE, Api.METADATA, metadata),
    ]


def _require_pipeline(service: Service, name: str) -> None:
    """Raises Error unless a pipeline of this name is meant to serve, whether or not it can."""
    if (definition := service.repository.definition_of(name)) is not None:
        from pyruntime.integrations.seldon.definition import PipelineDefinition

        if isinstance(definition, PipelineDefinition):
            return
    service.require_started()
    raise Error(Code.NOT_FOUND, f"no pipeline named {name[:200]!r} is loaded")


def _read_query(url: bytes) -> _Query:
    text = url.partition(b"?")[2].decode(errors="replace")
    try:
        query = msgspec.convert(dict(parse_qsl(text, keep_blank_values=True)), _Query, strict=False)
    except msgspec.ValidationError as error:
        known = ", ".join(_Query.__struct_fields__)
        raise Error(Code.INVALID_ARGUMENT, f"{str(error)[:200]}; the query takes {known}") from None
    if not 1 <= query.limit <= _MAX_PAGE:
        raise Error(Code.INVALID_ARGUMENT, f"limit must be from 1 to {_MAX_PAGE}")
    if query.request_id == "":
        raise Error(Code.INVALID_ARGUMENT, "request_id is empty")
    return query


def _within_bytes(results: Iterator[Result]) -> Iterator[Result]:
    nbytes = 0
    while nbytes < _MAX_PAGE_BYTES and (result := next(results, None)):
        nbytes += result.nbytes
        yield result


async def _entry(engine: Engine, result: Result) -> dict[str, object]:
    entry: dict[str, object] = {
        "offset": result.offset,
        "step": result.step,
        "request_id": result.request_id,
        "time": result.time,
    }
    if result.error is not None:
        return entry | {"error": result.error}
    try:
        response = await codecs.encode_response(result.response(engine), codecs.Encoding.JSON)
    except Error as error:  # one that JSON cannot hold must not hide the others
        return entry | {"error": error.args[1]}
    return entry | {"response": msgspec.Raw(response)}
