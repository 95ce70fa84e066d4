"""Adds the endpoint for Vertex AI to the server, if --allow-vertex-ai is on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pyruntime.frontends.endpoints import http_listener
from pyruntime.plugins import Plugin

if TYPE_CHECKING:
    from pyruntime.frontends.endpoints import Endpoint
    from pyruntime.frontends.http.routing import Routes
    from pyruntime.frontends.port import Port
    from pyruntime.integrations.vertex.routes import VertexAi
    from pyruntime.options import Address
    from pyruntime.service import Service


class VertexAiPlugin(Plugin):
    _platform: VertexAi | None = None

    def address(self) -> Address | None:
        return self.options.vertex_ai

    def endpoint(self, port: Port, service: Service, protocol: Routes) -> Endpoint:
        from pyruntime.integrations.vertex import routes

        self._platform = routes.VertexAi(self.options.vertex_ai_config, service, protocol)
        return http_listener(port, self.options, service, self._platform.routes)

    def start(self) -> None:
        if self._platform:
            self._platform.choose_default_model()
