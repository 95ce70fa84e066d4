"""gRPC's standard reflection service, which describes `protos/` to tools such as grpcurl."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from pyruntime._core import Code, grpc_status
from pyruntime.config.schema import POOL, SERVICE, Message
from pyruntime.service import Json, Service

REFLECTION_SERVICES = (
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
)
_SERVICES = ("grpc.health.v1.Health", *REFLECTION_SERVICES, SERVICE.full_name)


async def reflect(_: Service, requests: AsyncIterator[Message]) -> AsyncIterator[Json]:
    async for request in requests:
        yield {"valid_host": request.host, "original_request": request, **_answer(request)}


def _answer(request: Message) -> Json:
    if (question := request.WhichOneof("message_request")) is None:
        return _error(Code.INVALID_ARGUMENT, "the request asks nothing; set its message_request")
    subject = getattr(request, question)
    try:
        match question:
            case "list_services":
                return {"list_services_response": {"service": [{"name": n} for n in _SERVICES]}}
            case "file_by_filename":
                return _files(POOL.FindFileByName(subject))
            case "file_containing_symbol":
                return _files(_file_containing(subject))
            case "all_extension_numbers_of_type":
                name = POOL.FindMessageTypeByName(subject).full_name
                return {"all_extension_numbers_response": {"base_type_name": name}}
            case _:
                return _error(Code.NOT_FOUND, "this server's messages have no extensions")
    except KeyError:
        return _error(Code.NOT_FOUND, f"{question}: {subject!r} is not in this server's schema")


def _file_containing(symbol: str) -> Any:
    try:
        return POOL.FindFileContainingSymbol(symbol)
    except KeyError:  # the pool does not count a method as a symbol
        return POOL.FindMethodByName(symbol).containing_service.file


def _files(file: Any) -> Json:
    serialized = {one.name: one.serialized_pb for one in _with_imports(file)}
    return {"file_descriptor_response": {"file_descriptor_proto": list(serialized.values())}}


def _with_imports(file: Any) -> Iterator[Any]:
    yield file
    for dependency in file.dependencies:
        yield from _with_imports(dependency)


def _error(code: Code, message: str) -> Json:
    number, details = grpc_status(code, message)
    return {"error_response": {"error_code": number, "error_message": details}}
