"""What SageMaker's and Vertex AI's routes share. Both pass requests on to the protocol's routes."""

from __future__ import annotations

from urllib.parse import quote

from pyruntime.config.errors import ConfigError
from pyruntime.frontends.http.messages import Pending, Reply, Request
from pyruntime.frontends.http.routing import Routes
from pyruntime.graphs.ensemble.compiler import step_models
from pyruntime.repository.catalog import Catalog


def pass_on(
    routes: Routes, request: Request, method: bytes, path: bytes, binary_type: bytes
) -> Reply | Pending:
    """The platforms drop unknown headers, so a binary body's JSON size follows `binary_type`."""
    content_type = request.headers.get(b"content-type", b"").strip()
    if content_type.startswith(binary_type):
        request.headers[b"inference-header-content-length"] = content_type[len(binary_type) :]
    request.headers.pop(b"seldon-model", None)  # the platform has chosen the model
    request.method, request.url = method, path
    return routes.handle(request)


def model_path(name: str, action: str) -> bytes:
    return f"/v2/models/{quote(name, safe='', errors='replace')}/{action}".encode()


def default_model(catalog: Catalog, name: str, setting: str) -> str:
    """`name`, which `setting` gave, or else the only model that is not a step of another."""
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
