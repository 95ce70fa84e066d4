"""Adds the live view's routes to the HTTP port."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pyruntime.plugins import Plugin

if TYPE_CHECKING:
    from pyruntime.frontends.http.routing import Route
    from pyruntime.frontends.port import Port
    from pyruntime.service import Service
    from pyruntime.tools.ui.live.view import LiveView


class LiveViewPlugin(Plugin):
    def routes(self, service: Service, port: Port) -> Iterable[Route]:
        from pyruntime.tools.ui.routes import ui_routes

        @functools.cache
        def live_view() -> LiveView:
            from pyruntime.tools.ui.live.view import LiveView

            return LiveView(service.engine, service.repository, service.readiness, self.options)

        return ui_routes(port, live_view)
