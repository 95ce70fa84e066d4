"""The gRPC methods that Python serves, on either transport: all but the two for inference.

Each only translates between messages and the implementation that HTTP uses too.
"""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from pyruntime import _core
from pyruntime._core import Code, Error, choose_model
from pyruntime.config.schema import POOL, SERVICE, Message
from pyruntime.frontends.access_keys import GrpcGuard
from pyruntime.frontends.grpc import reflection
from pyruntime.frontends.shared_memory import SharedMemory
from pyruntime.options.access import Api, Restriction
from pyruntime.service import Json, Service
from pyruntime.telemetry import logs

log = logging.getLogger("pyruntime")

_PREFIX = f"/{SERVICE.full_name}/"
INFER_PATH = f"{_PREFIX}ModelInfer"
_STREAM_INFER_PATH = f"{_PREFIX}ModelStreamInfer"

_WATCH_PERIOD_S = 0.2

_LOG_CHOICES = {bool: "bool_param", int: "uint32_param", str: "string_param"}


@dataclass
class MethodCall:
    """One call of a method that Python serves."""

    session: _core.GrpcSession | _core.GrpcioSession
    stream: int
    seldon_model: str  # the metadata of that name, or empty
    regions: _core.SharedRegions | None  # the shared memory of the client's user
    messages: asyncio.Queue[bytes | None] = field(default_factory=asyncio.Queue)

    async def read(self) -> bytes | None:
        """The client's next message, or None after its last."""
        self.session.read(self.stream)
        # Even if the message is there already: a client with many must not keep the loop to itself.
        await asyncio.sleep(0)
        return await self.messages.get()


# Takes the request, and returns the fields of the response, or None for an empty one. One that is
# `async` runs to its end even if the client leaves.
_Unary = Callable[[Message, MethodCall], Json | Awaitable[Json | None] | None]

# Takes the requests, and yields the fields of each response. It is cancelled when the client leaves
# or the server stops.
_Streaming = Callable[[Service, AsyncIterator[Message]], AsyncIterator[Json]]


def _unary_methods(service: Service) -> dict[str, tuple[Api, _Unary]]:
    """By path: the API whose key the method needs, and its handler."""

    def model_ready(ask: Message, call: MethodCall) -> Awaitable[Json]:
        name = choose_model(call.seldon_model, ask.name)
        return _as_field("ready", service.is_model_ready(name, ask.version))

    def memory(call: MethodCall) -> SharedMemory:
        return SharedMemory(service, call.regions)

    by_api: dict[Api, dict[str, _Unary]] = {
        Api.HEALTH: {
            "ServerLive": lambda *_: {"live": True},
            "ServerReady": lambda *_: _as_field("ready", service.is_ready()),
            "ModelReady": model_ready,
        },
        Api.METADATA: {
            "ServerMetadata": lambda *_: service.server_metadata(),
            "ModelMetadata": lambda ask, call: service.model_metadata(
                choose_model(call.seldon_model, ask.name), ask.version
            ),
        },
        Api.MODEL_CONFIG: {
            "ModelConfig": lambda ask, _: {"config": service.model_config(ask.name, ask.version)}
        },
        Api.STATISTICS: {
            "ModelStatistics": lambda ask, _: service.statistics(ask.name, ask.version)
        },
        Api.TRACE: {"TraceSetting": lambda ask, _: _update_trace_settings(service, ask)},
        Api.LOGGING: {"LogSettings": lambda ask, _: _update_log_settings(ask)},
        Api.MODEL_REPOSITORY: {
            "RepositoryIndex": lambda ask, _: _as_field(
                "models", service.repository_index(ask.ready)
            ),
            "RepositoryModelLoad": lambda ask, _: service.load_model(
                ask.model_name, _parameters(ask.parameters)
            ),
            "RepositoryModelUnload": lambda ask, _: service.unload_model(
                ask.model_name, _parameters(ask.parameters)
            ),
        },
        Api.SHARED_MEMORY: {
            "SystemSharedMemoryRegister": lambda ask, call: memory(call).register_system(
                ask.name, ask.key, ask.offset, ask.byte_size
            ),
            "SystemSharedMemoryUnregister": lambda ask, call: memory(call).unregister_system(
                ask.name
            ),
            "SystemSharedMemoryStatus": lambda ask, call: _regions(
                memory(call).system_status(ask.name)
            ),
            "CudaSharedMemoryRegister": lambda ask, call: memory(call).register_cuda(
                ask.name, ask.raw_handle, ask.device_id, ask.byte_size
            ),
            "CudaSharedMemoryUnregister": lambda ask, call: memory(call).unregister_cuda(ask.name),
            "CudaSharedMemoryStatus": lambda ask, call: _regions(
                memory(call).cuda_status(ask.name)
            ),
        },
    }
    methods = {_PREFIX + name: (api, one) for api in by_api for name, one in by_api[api].items()}
    methods["/grpc.health.v1.Health/Check"] = Api.HEALTH, lambda *_: _check_health(service)
    return methods


class Methods:
    """The methods of one gRPC endpoint."""

    def __init__(
        self,
        service: Service,
        restrictions: Sequence[Restriction],
        forward_pattern: re.Pattern[str] | None,
    ) -> None:
        self._service = service
        self.engine = service.engine
        self.forward_pattern = forward_pattern
        self._unary = _unary_methods(service)
        apis = {path: api for path, (api, _) in (*self._unary.items(), *_STREAMING.items())}
        apis[INFER_PATH] = apis[_STREAM_INFER_PATH] = Api.INFERENCE
        self.guard = GrpcGuard(restrictions, apis) if restrictions else None
        self.regions = service.regions
        self.draining = asyncio.Event()  # a transport sets it, to end the streams

    def serves(self, path: str) -> bool:
        return path in self._unary or path in _STREAMING

    async def serve(self, path: str, call: MethodCall) -> None:
        """Raises only Error, which is then the call's status."""
        method = POOL.FindMethodByName(path[1:].replace("/", "."))
        try:
            if path in _STREAMING:
                await self._until_draining(self._serve_stream(path, method, call))
            else:
                await self._serve_unary(path, method, call)
        except Error:
            raise
        except DecodeError as error:
            problem = f"the message is not a valid {method.input_type.name}"
            raise Error(Code.INVALID_ARGUMENT, problem) from error
        except Exception as error:
            log.exception("%s failed", method.name)
            raise Error(Code.INTERNAL, f"{method.name} failed; see the server's log") from error

    async def _serve_unary(self, path: str, method: Any, call: MethodCall) -> None:
        if (message := await call.read()) is None:
            raise Error(Code.INVALID_ARGUMENT, "the request ended before its message was whole")
        request = GetMessageClass(method.input_type).FromString(message)
        del message  # a load's may be large
        _, handler = self._unary[path]
        fields = handler(request, call)
        if isinstance(fields, Awaitable):
            fields = await asyncio.shield(fields)
        _respond(method, call, fields or {})

    async def _serve_stream(self, path: str, method: Any, call: MethodCall) -> None:
        async def requests() -> AsyncIterator[Message]:
            while (message := await call.read()) is not None:
                yield GetMessageClass(method.input_type).FromString(message)

        _, handler = _STREAMING[path]
        async for fields in handler(self._service, requests()):
            _respond(method, call, fields)

    async def _until_draining(self, work: Awaitable[None]) -> None:
        working = asyncio.ensure_future(work)
        stopping = asyncio.create_task(self.draining.wait())
        try:
            await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise Error(Code.UNAVAILABLE, "the server is shutting down")
            working.result()
        finally:
            working.cancel()
            stopping.cancel()


def _respond(method: Any, call: MethodCall, fields: Json) -> None:
    response = GetMessageClass(method.output_type)(**fields)
    call.session.write(call.stream, response.SerializeToString())


async def _check_health(service: Service) -> Json:
    """gRPC's standard health service: serving means ready, whatever is named, as in Triton."""
    return {"status": "SERVING" if await service.is_ready() else "NOT_SERVING"}


async def _watch_health(service: Service, requests: AsyncIterator[Message]) -> AsyncIterator[Json]:
    if await anext(requests, None) is None:
        raise Error(Code.INVALID_ARGUMENT, "the request ended before its message began")
    reported = None
    while True:
        if (status := await _check_health(service)) != reported:
            yield (reported := status)
        await asyncio.sleep(_WATCH_PERIOD_S)


async def _as_field(name: str, value: Awaitable[object]) -> Json:
    return {name: await value}


def _parameters(choices: Mapping[str, Message]) -> dict[str, Any]:
    return {
        key: getattr(value, choice) if (choice := value.WhichOneof("parameter_choice")) else None
        for key, value in choices.items()
    }


def _regions(regions: list[Json]) -> Json:
    return {"regions": {region["name"]: region for region in regions}}


def _update_log_settings(request: Message) -> Json:
    changes = {name: one for name, one in _parameters(request.settings).items() if one is not None}
    settings = logs.update_settings(changes)
    return {"settings": {name: {_LOG_CHOICES[type(one)]: one} for name, one in settings.items()}}


def _update_trace_settings(service: Service, request: Message) -> Json:
    """In these messages, every setting is a list of strings."""
    changes = {name: _trace_value(name, [*one.value]) for name, one in request.settings.items()}
    return {
        "settings": {
            name: {"value": [value] if isinstance(value, str) else value}
            for name, value in service.trace_settings(request.model_name, changes).items()
        }
    }


def _trace_value(name: str, values: list[str]) -> str | list[str] | None:
    return values[0] if len(values) == 1 and name != "trace_level" else values or None


_STREAMING: dict[str, tuple[Api, _Streaming]] = {
    "/grpc.health.v1.Health/Watch": (Api.HEALTH, _watch_health),
    **{
        f"/{name}/ServerReflectionInfo": (Api.METADATA, reflection.reflect)
        for name in reflection.REFLECTION_SERVICES
    },
}
