"""Adds the endpoint for SageMaker to the server, if --allow-sagemaker is on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pyruntime.frontends.endpoints import http_listener
from pyruntime.plugins import Plugin

if TYPE_CHECKING:
    from pyruntime.frontends.endpoints import Endpoint
    from pyruntime.frontends.http.routing import Routes
    from pyruntime.frontends.port import Port
    from pyruntime.integrations.sagemaker.routes import SageMaker
    from pyruntime.options import Address
    from pyruntime.service import Service


class SageMakerPlugin(Plugin):
    _platform: SageMaker | None = None

    def address(self) -> Address | None:
        return self.options.sagemaker

    def endpoint(self, port: Port, service: Service, protocol: Routes) -> Endpoint:
        from pyruntime.integrations.sagemaker import routes

        self._platform = routes.SageMaker(self.options, service, port, protocol)
        return http_listener(port, self.options, service, self._platform.routes)

    def start(self) -> None:
        if self._platform:
            self._platform.choose_default_model()
