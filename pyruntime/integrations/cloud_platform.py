"""The base of the SageMaker and Vertex AI plugins. Each has an endpoint of its own, whose routes
pass requests on to the V2 protocol's.
"""

from urllib.parse import quote

from pyruntime.config.errors import ConfigError
from pyruntime.frontends.http.connection import http_listener
from pyruntime.frontends.http.messages import Pending, Reply, Request
from pyruntime.frontends.http.routing import Route, Routes
from pyruntime.frontends.port import Endpoint, Port
from pyruntime.graphs.ensemble.compiler import step_models
from pyruntime.plugins import Plugin
from pyruntime.repository.catalog import Catalog
from pyruntime.service import Service


class CloudPlatform(Plugin):
    # The platforms drop unknown headers, so a binary body's JSON size follows this content type.
    BINARY_TYPE: bytes

    def platform_routes(self, port: Port) -> list[Route]:
        raise NotImplementedError

    def endpoint(self, port: Port, service: Service, protocol: Routes) -> Endpoint:
        self._service, self._protocol = service, protocol
        return http_listener(port, self.options, service, Routes(*self.platform_routes(port)))

    def pass_on(
        self, request: Request, method: bytes, path: bytes, routes: Routes | None = None
    ) -> Reply | Pending:
        """Has `routes`, or else the V2 protocol's, answer the request as if it had this path."""
        content_type = request.headers.get(b"content-type", b"").strip()
        if content_type.startswith(self.BINARY_TYPE):
            json_size = content_type.removeprefix(self.BINARY_TYPE)
            request.headers[b"inference-header-content-length"] = json_size
        request.headers.pop(b"seldon-model", None)  # the platform has chosen the model
        request.method, request.url = method, path
        return (routes or self._protocol).handle(request)


def model_path(name: str, action: str) -> bytes:
    return f"/v2/models/{quote(name, safe='', errors='replace')}/{action}".encode()


def default_model(catalog: Catalog, name: str, setting: str) -> str:
    """`name`, from `setting`, or else the only model that is not a step. Raises ConfigError."""
    loaded = {entry.name: entry.versions.values() for entry in catalog.values() if entry.versions}
    if name:
        if name in loaded:
            return name
        problem = f"{setting} is {name!r}, which is not loaded"
        raise ConfigError(f"{problem}; the loaded models are {sorted(loaded)}")
    steps = (
        one.definition.steps if one.definition else step_models(one.config)
        for versions in loaded.values()
        for one in versions
    )
    outermost = sorted(set(loaded).difference(*steps))
    if len(outermost) != 1:
        problem = f"expected a single model to be the default, and found {outermost}"
        raise ConfigError(f"{problem}; name one with {setting}")
    return outermost[0]
