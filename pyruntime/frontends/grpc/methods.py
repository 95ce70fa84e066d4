"""The gRPC methods that Python serves: all but the two for inference, which the core reads."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, Protocol

from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from pyruntime._core import Code, Error, SharedRegions, choose_model
from pyruntime.config.schema import POOL, SERVICE, Message
from pyruntime.frontends.grpc import health, model_control, reflection
from pyruntime.frontends.grpc.guard import Guard
from pyruntime.frontends.grpc.log_settings import update_log_settings
from pyruntime.frontends.grpc.shared_memory import SHARED_MEMORY_METHODS
from pyruntime.frontends.grpc.trace_settings import update_trace_settings
from pyruntime.options import Api, Restriction
from pyruntime.service import Json, Service

log = logging.getLogger("pyruntime")

_PREFIX = f"/{SERVICE.full_name}/"
INFER_PATH = f"{_PREFIX}ModelInfer"
STREAM_INFER_PATH = f"{_PREFIX}ModelStreamInfer"


async def _ready(check: Awaitable[bool]) -> Json:
    return {"ready": await check}


# Each takes the request, and returns the fields of the response. One that is `async` runs to its
# end even if the client leaves.
_HANDLERS: dict[str, Callable[[Service, Message], Json | Awaitable[Json]]] = {
    "ServerLive": lambda service, _: {"live": True},
    "ServerReady": lambda service, _: _ready(service.is_ready()),
    "ServerMetadata": lambda service, _: service.server_metadata(),
    "ModelReady": lambda service, ask: _ready(service.is_model_ready(ask.name, ask.version)),
    "ModelMetadata": lambda service, ask: service.model_metadata(ask.name, ask.version),
    "ModelConfig": lambda service, ask: {"config": service.model_config(ask.name, ask.version)},
    "ModelStatistics": lambda service, ask: service.statistics(ask.name, ask.version),
    "TraceSetting": update_trace_settings,
    "LogSettings": lambda _, ask: update_log_settings(ask),
    "RepositoryIndex": model_control.index,
    "RepositoryModelLoad": model_control.load,
    "RepositoryModelUnload": model_control.unload,
}

# Each takes the requests, and yields the fields of each response. It is cancelled when the client
# leaves or the server stops.
_STREAMS: dict[str, Callable[[Service, AsyncIterator[Message]], AsyncIterator[Json]]] = {
    "/grpc.health.v1.Health/Watch": health.watch,
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo": reflection.reflect,
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": reflection.reflect,
}

_UNARY = {_PREFIX + name: handler for name, handler in _HANDLERS.items()}
_UNARY["/grpc.health.v1.Health/Check"] = health.check
# These take the client's regions too.
_WITH_REGIONS = {_PREFIX + name: handler for name, handler in SHARED_MEMORY_METHODS.items()}

# By a method's name. One that is left out stops the server at launch.
_APIS = {
    **dict.fromkeys(("ServerLive", "ServerReady", "ModelReady", "Check", "Watch"), Api.HEALTH),
    **dict.fromkeys(("ServerMetadata", "ModelMetadata", "ServerReflectionInfo"), Api.METADATA),
    **dict.fromkeys(("ModelInfer", "ModelStreamInfer"), Api.INFERENCE),
    **dict.fromkeys(SHARED_MEMORY_METHODS, Api.SHARED_MEMORY),
    "ModelConfig": Api.MODEL_CONFIG,
    "ModelStatistics": Api.STATISTICS,
    "TraceSetting": Api.TRACE,
    "LogSettings": Api.LOGGING,
    "RepositoryIndex": Api.MODEL_REPOSITORY,
    "RepositoryModelLoad": Api.MODEL_REPOSITORY,
    "RepositoryModelUnload": Api.MODEL_REPOSITORY,
}
_API_OF_PATH = {
    path: _APIS[path.rpartition("/")[2]]
    for path in (INFER_PATH, STREAM_INFER_PATH, *_UNARY, *_WITH_REGIONS, *_STREAMS)
}


class Call(Protocol):
    """A transport's side of one call."""

    @property
    def seldon_model(self) -> str:
        """The metadata of that name, or nothing."""

    @property
    def regions(self) -> SharedRegions | None:
        """The shared memory of the client's user."""

    async def read(self) -> bytes | None:
        """The client's next message, or None after its last."""

    async def write(self, message: bytes) -> None: ...


class Methods:
    def __init__(self, service: Service, restrictions: Sequence[Restriction]) -> None:
        self._service = service
        # A transport asks it about each call, before it reads any message.
        self.guard = Guard(restrictions, _API_OF_PATH) if restrictions else None
        self.regions = service.regions
        self.draining = asyncio.Event()  # a transport sets it, to end the streams

    def serves(self, path: str) -> bool:
        return path in _UNARY or path in _WITH_REGIONS or path in _STREAMS

    async def serve(self, path: str, call: Call) -> None:
        """Raises only Error, which is then the call's status."""
        method = POOL.FindMethodByName(path[1:].replace("/", "."))
        try:
            if path in _STREAMS:
                await self._until_draining(self._stream(path, method, call))
            else:
                await self._answer(path, method, call)
        except Error:
            raise
        except DecodeError as error:
            problem = f"the message is not a valid {method.input_type.name}"
            raise Error(Code.INVALID_ARGUMENT, problem) from error
        except Exception as error:
            log.exception("%s failed", method.name)
            raise Error(Code.INTERNAL, f"{method.name} failed; see the server's log") from error

    async def _answer(self, path: str, method: Any, call: Call) -> None:
        request: Message = GetMessageClass(method.input_type).FromString(await only_message(call))
        if method.name in ("ModelReady", "ModelMetadata") and (header := call.seldon_model):
            request.name = choose_model(header, request.name)
        if path in _WITH_REGIONS:
            fields = _WITH_REGIONS[path](self._service, call.regions, request)
        else:
            fields = _UNARY[path](self._service, request)
        if isinstance(fields, Awaitable):
            fields = await asyncio.shield(fields)
        await call.write(GetMessageClass(method.output_type)(**fields).SerializeToString())

    async def _stream(self, path: str, method: Any, call: Call) -> None:
        async def requests() -> AsyncIterator[Message]:
            while (message := await call.read()) is not None:
                yield GetMessageClass(method.input_type).FromString(message)

        async for fields in _STREAMS[path](self._service, requests()):
            await call.write(GetMessageClass(method.output_type)(**fields).SerializeToString())

    async def _until_draining(self, work: Awaitable[None]) -> None:
        working = asyncio.ensure_future(work)
        stopping = asyncio.create_task(self.draining.wait())
        try:
            await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise shutting_down()
            working.result()
        finally:
            working.cancel()
            stopping.cancel()


async def only_message(call: Call) -> bytes:
    if (message := await call.read()) is None:
        raise Error(Code.INVALID_ARGUMENT, "the request ended before its message was whole")
    return message


def shutting_down() -> Error:
    return Error(Code.UNAVAILABLE, "the server is shutting down")
