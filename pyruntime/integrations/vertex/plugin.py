"""Vertex AI's two routes. It forwards only POSTs to one path, so a header names any other."""

import re

from pyruntime.config.errors import ConfigError
from pyruntime.frontends.http.messages import Pending, Reply, Request, error_reply, quoted
from pyruntime.frontends.http.routes import metrics_routes
from pyruntime.frontends.http.routing import Route, Routes
from pyruntime.frontends.port import Port
from pyruntime.integrations.cloud_platform import CloudPlatform, default_model, model_path
from pyruntime.options.access import Api
from pyruntime.options.fields import Address

_REDIRECT = b"x-vertex-ai-triton-redirect"
_MODEL = rb"/v2/models/[^/?]+(?:/versions/[^/?]+)?"

# The method that each redirect stands for. None of them changes the server.
_REDIRECTS = {
    b"POST": re.compile(_MODEL + rb"/(?:infer|generate|generate_stream)|/v2/repository/index"),
    b"GET": re.compile(
        _MODEL + rb"(?:/ready|/config|/stats)?|/v2|/v2/health/(?:live|ready)"
        rb"|/v2/(?:system|cuda)sharedmemory(?:/region/[^/?]+)?/status"
    ),
}
_FORBIDDEN = re.compile(rb"/v2/(?:repository|systemsharedmemory|cudasharedmemory)/.*")


class VertexAiPlugin(CloudPlatform):
    BINARY_TYPE = b"application/vnd.vertex-ai-triton.binary+json;json-header-size="

    def address(self) -> Address | None:
        return self.options.vertex_ai

    def platform_routes(self, port: Port) -> list[Route]:
        options = self.options.vertex_ai_config
        self._metrics = metrics_routes(self._service)
        return [
            (b"POST", re.escape(options.predict_route.encode()), self._api_of, self._predict),
            (b"GET", re.escape(options.health_route.encode()), Api.HEALTH, self._health),
        ]

    def start(self) -> None:
        name = self.options.vertex_ai_config.default_model
        try:
            name = default_model(self._service.catalog, name, "--vertex-ai-default-model")
        except ConfigError as error:
            raise ConfigError(f"cannot serve vertex-ai: {error}") from None
        self._default_path = model_path(name, "infer")

    def _health(self, request: Request) -> Reply | Pending:
        return self.pass_on(request, b"GET", b"/v2/health/ready")

    def _api_of(self, request: Request) -> Api | Reply:
        if _REDIRECT not in request.headers:
            return Api.INFERENCE
        if isinstance(target := self._redirected(request.headers[_REDIRECT]), Reply):
            return target
        method, path, routes = target
        return routes.api_of(Request(method, path))

    def _predict(self, request: Request) -> Reply | Pending:
        if _REDIRECT not in request.headers:
            self._service.require_started()
            return self.pass_on(request, b"POST", self._default_path)
        target = self._redirected(request.headers[_REDIRECT])
        return target if isinstance(target, Reply) else self.pass_on(request, *target)

    def _redirected(self, redirect: bytes) -> tuple[bytes, bytes, Routes] | Reply:
        path = b"/" + redirect.strip()
        if path == b"/metrics":
            return b"GET", path, self._metrics
        for method, pattern in _REDIRECTS.items():
            if pattern.fullmatch(path):
                return method, path, self._protocol
        found = f"X-Vertex-Ai-Triton-Redirect is {quoted(redirect)}"
        if _FORBIDDEN.fullmatch(path):
            return error_reply(403, f"{found}; only the HTTP and gRPC endpoints change the server")
        return error_reply(400, f"{found}; expected a path such as v2/models/NAME/infer")
