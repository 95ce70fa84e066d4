"""The unary methods of GRPCInferenceService, but for ModelInfer, which the core reads itself."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

from google.protobuf.message import DecodeError

from pyruntime._core import Code, Error
from pyruntime.config.schema import SERVICE, Message, message_class
from pyruntime.frontends.grpc import model_control
from pyruntime.frontends.grpc.log_settings import update_log_settings
from pyruntime.service import Json, Service

log = logging.getLogger("pyruntime")

_PREFIX = f"/{SERVICE.full_name}/"
INFER_PATH = f"{_PREFIX}ModelInfer"

# Each takes the request, and returns the fields of the response. One that is `async` runs to its
# end even if the client leaves.
_HANDLERS: dict[str, Callable[[Service, Message], Json | Awaitable[Json]]] = {
    "ServerLive": lambda service, _: {"live": True},
    "ServerReady": lambda service, _: {"ready": service.is_ready()},
    "ServerMetadata": lambda service, _: service.server_metadata(),
    "ModelReady": lambda service, ask: {"ready": service.is_model_ready(ask.name, ask.version)},
    "ModelMetadata": lambda service, ask: service.model_metadata(ask.name, ask.version),
    "ModelConfig": lambda service, ask: {"config": service.model_config(ask.name, ask.version)},
    "ModelStatistics": lambda service, ask: service.statistics(ask.name, ask.version),
    "LogSettings": lambda _, ask: update_log_settings(ask),
    "RepositoryIndex": model_control.index,
    "RepositoryModelLoad": model_control.load,
    "RepositoryModelUnload": model_control.unload,
}


class Methods:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._by_path = {_PREFIX + name: SERVICE.methods_by_name[name] for name in _HANDLERS}

    def serves(self, path: str) -> bool:
        return path in self._by_path

    async def call(self, path: str, message: bytes) -> bytes:
        """From one serialized message to another. Raises only Error."""
        method = self._by_path[path]
        try:
            request = message_class(method.input_type.name).FromString(message)
            fields = _HANDLERS[method.name](self._service, request)
            if isinstance(fields, Awaitable):
                fields = await asyncio.shield(fields)
            reply: bytes = message_class(method.output_type.name)(**fields).SerializeToString()
        except Error:
            raise
        except DecodeError as error:
            problem = f"the message is not a valid {method.input_type.name}"
            raise Error(Code.INVALID_ARGUMENT, problem) from error
        except Exception as error:
            log.exception("%s failed", method.name)
            raise Error(Code.INTERNAL, f"{method.name} failed; see the server's log") from error
        return reply
