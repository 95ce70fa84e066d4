"""Adds the live view's routes to the HTTP port."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pyruntime.plugins import Plugin

if TYPE_CHECKING:
    from pyruntime.frontends.http.routing import Route
    from pyruntime.frontends.port import Port
    from pyruntime.service import Service


class LiveViewPlugin(Plugin):
    def routes(self, service: Service, port: Port) -> Iterable[Route]:
        from pyruntime.tools.ui.routes import ui_routes

        return ui_routes(service, port, self.options)
