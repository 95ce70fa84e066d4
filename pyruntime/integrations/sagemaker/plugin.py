"""SageMaker's routes, for an endpoint with one model and for one with many."""

import re
from collections.abc import Callable

import msgspec

from pyruntime._core import Code, Error
from pyruntime.config.errors import ConfigError
from pyruntime.frontends.http.messages import Pending, Reply, Request, error_reply, json_reply
from pyruntime.frontends.http.routes import decode_small
from pyruntime.frontends.http.routing import Route
from pyruntime.frontends.port import Port
from pyruntime.integrations.cloud_platform import CloudPlatform, default_model, model_path
from pyruntime.integrations.sagemaker.archives import SAGEMAKER_ROOT, Archives
from pyruntime.options.access import Api
from pyruntime.options.fields import Address

_BINARY_TYPE = b"application/vnd.sagemaker-triton.binary+json;json-header-size="
_PROTOCOL_BINARY_HEADERS = b"application/octet-stream\r\nInference-Header-Content-Length: "
_MODEL = rb"/models/([^/?]+)"

# How the frameworks say it. At a 507, SageMaker unloads other models and tries again.
_OUT_OF_MEMORY = re.compile(
    rb"(?i:out[ _]?of[ _]?memory|failed to allocate memory)"
    rb"|MemoryError|\bOOM\b|ALLOC_FAILED|No space left on device"
)


class _LoadRequest(msgspec.Struct):
    model_name: str
    url: str


class SageMakerPlugin(CloudPlatform):
    BINARY_TYPE = _BINARY_TYPE
    _default_path = b""
    _why_no_default = ""

    def address(self) -> Address | None:
        return self.options.sagemaker

    def platform_routes(self, port: Port) -> list[Route]:
        # Loading a folder runs its code, so other hosts may name only what SageMaker unpacked.
        root = None if self.options.repository.allows_upload else SAGEMAKER_ROOT
        self._archives = Archives(self._service.repository, root, allows_own=port.is_loopback)
        return [
            (b"POST", b"/invocations", Api.INFERENCE, self._invoke_default),
            (b"POST", _MODEL + b"/invoke", Api.INFERENCE, self._invoke),
            (b"GET", b"/ping", Api.HEALTH, self._ping),
            (b"GET", b"/models/?", Api.MODEL_REPOSITORY, self._list),
            (b"POST", b"/models/?", Api.MODEL_REPOSITORY, self._load),
            (b"GET", _MODEL, Api.MODEL_REPOSITORY, self._show),
            (b"DELETE", _MODEL, Api.MODEL_REPOSITORY, self._unload),
        ]

    def start(self) -> None:
        options = self.options.sagemaker_config
        name = options.default_model
        try:
            name = default_model(self._service.catalog, name, "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME")
        except ConfigError as error:
            if options.needs_default_model:
                raise ConfigError(f"cannot serve sagemaker: {error}") from None
            self._why_no_default = str(error)
        if name:  # one that is named may be loaded later
            self._default_path = model_path(name, options.inference_type)

    def _ping(self, request: Request) -> Reply | Pending:
        self._service.require_started()  # even if a ping asks only for liveness
        path = b"/v2/health/" + self.options.sagemaker_config.ping_mode.encode()
        return self.pass_on(request, b"GET", path)

    def _invoke_default(self, request: Request) -> Reply | Pending:
        self._service.require_started()
        if not self._default_path:
            return error_reply(400, self._why_no_default)
        return self._call(request, self._default_path)

    def _invoke(self, request: Request, name: str) -> Reply | Pending:
        return self._call(request, model_path(self._archives.find(name).model, "infer"))

    def _call(self, request: Request, path: bytes) -> Reply | Pending:
        outcome = self.pass_on(request, b"POST", path)
        return _translate(outcome) if isinstance(outcome, Reply) else _TranslatedPending(outcome)

    def _list(self, _: Request) -> Reply:
        return json_reply({"models": list(map(self._describe, sorted(self._archives.loaded)))})

    def _show(self, _: Request, name: str) -> Reply:
        return json_reply(self._describe(name))

    def _describe(self, name: str) -> dict[str, str]:
        return {"modelName": name, "modelUrl": self._archives.find(name).url}

    async def _load(self, request: Request) -> Reply:
        self._service.require_started()
        load = decode_small(request.body, _LoadRequest, '{"model_name": NAME, "url": FOLDER}')
        target = request.headers.get(b"x-amzn-sagemaker-target-model", b"").strip()
        try:
            await self._archives.load(load.model_name, load.url, target.decode(errors="replace"))
        except Error as error:
            code, message = error.args
            return _translate(error_reply(409 if code is Code.ALREADY_EXISTS else 400, message))
        return Reply(200)

    async def _unload(self, _: Request, name: str) -> Reply:
        await self._archives.unload(name)
        return Reply(200)


class _TranslatedPending:
    def __init__(self, pending: Pending) -> None:
        self._pending = pending

    def start(self, respond: Callable[[Reply], None]) -> None:
        self._pending.start(lambda reply: respond(_translate(reply)))

    def cancel(self) -> None:
        self._pending.cancel()


def _translate(reply: Reply) -> Reply:
    """Gives a reply SageMaker's content type for binary data, or its status for no memory."""
    if reply.status == 200:
        reply.headers = reply.headers.replace(_PROTOCOL_BINARY_HEADERS, _BINARY_TYPE)
    elif reply.status in (400, 500) and _OUT_OF_MEMORY.search(reply.body):
        reply.status = 507
    return reply
