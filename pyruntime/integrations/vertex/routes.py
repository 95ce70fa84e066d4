"""Vertex AI's two routes. It forwards only POSTs to one path, so a header names any other."""

from __future__ import annotations

import re

from pyruntime.config.errors import ConfigError
from pyruntime.frontends.http.messages import Pending, Reply, Request, error_reply, quoted
from pyruntime.frontends.http.routes import metrics_routes
from pyruntime.frontends.http.routing import Routes
from pyruntime.integrations import cloud_routes
from pyruntime.options import Api, VertexAiOptions
from pyruntime.service import Service

_BINARY_TYPE = b"application/vnd.vertex-ai-triton.binary+json;json-header-size="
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


class VertexAi:
    def __init__(self, options: VertexAiOptions, service: Service, protocol: Routes) -> None:
        self._options = options
        self._service = service
        self._protocol = protocol
        self._metrics = metrics_routes(service)
        self._default_path = b""
        self.routes = Routes(
            (b"POST", re.escape(options.predict_route.encode()), self._api_of, self._predict),
            (b"GET", re.escape(options.health_route.encode()), Api.HEALTH, self._health),
        )

    def choose_default_model(self) -> None:
        catalog, name = self._service.catalog, self._options.default_model
        try:
            name = cloud_routes.default_model(catalog, name, "--vertex-ai-default-model")
        except ConfigError as error:
            raise ConfigError(f"cannot serve vertex-ai: {error}") from None
        self._default_path = cloud_routes.model_path(name, "infer")

    def _health(self, request: Request) -> Reply | Pending:
        return _pass_on(self._protocol, request, b"GET", b"/v2/health/ready")

    def _api_of(self, request: Request) -> Api | Reply:
        if _REDIRECT not in request.headers:
            return Api.INFERENCE
        target = self._redirected(request.headers[_REDIRECT])
        if isinstance(target, Reply):
            return target
        routes, method, path = target
        return routes.api_of(Request(method, path))

    def _predict(self, request: Request) -> Reply | Pending:
        if _REDIRECT not in request.headers:
            self._service.require_started()
            return _pass_on(self._protocol, request, b"POST", self._default_path)
        target = self._redirected(request.headers[_REDIRECT])
        if isinstance(target, Reply):
            return target
        routes, method, path = target
        return _pass_on(routes, request, method, path)

    def _redirected(self, redirect: bytes) -> tuple[Routes, bytes, bytes] | Reply:
        path = b"/" + redirect.strip()
        if path == b"/metrics":
            return self._metrics, b"GET", path
        for method, pattern in _REDIRECTS.items():
            if pattern.fullmatch(path):
                return self._protocol, method, path
        found = f"X-Vertex-Ai-Triton-Redirect is {quoted(redirect)}"
        if _FORBIDDEN.fullmatch(path):
            return error_reply(403, f"{found}; only the HTTP and gRPC endpoints change the server")
        return error_reply(400, f"{found}; expected a path such as v2/models/NAME/infer")


def _pass_on(routes: Routes, request: Request, method: bytes, path: bytes) -> Reply | Pending:
    return cloud_routes.pass_on(routes, request, method, path, _BINARY_TYPE)
