"""The optional parts of the server, and the one interface through which they attach to it.

Nothing else imports an integration or the live view. To remove one, delete its folder and its line
in `PLUGINS`. A plugin that every server has must import its heavy parts lazily.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyruntime.frontends.http.routing import Route, Routes
    from pyruntime.frontends.port import Endpoint, Port
    from pyruntime.options.fields import Address, Options
    from pyruntime.repository.sources.manifests.kinds import ManifestKind
    from pyruntime.service import Service

# Each plugin's class, and whether a server with these options has it.
PLUGINS: dict[str, Callable[[Options], object]] = {
    "integrations.kserve.plugin:KServePlugin": lambda _: True,
    "integrations.seldon.plugin:SeldonPlugin": lambda _: True,
    "integrations.sagemaker.plugin:SageMakerPlugin": lambda options: options.sagemaker,
    "integrations.vertex.plugin:VertexAiPlugin": lambda options: options.vertex_ai,
    "integrations.kafka.plugin:KafkaPlugin": lambda options: options.kafka,  # needs Seldon
    "tools.ui.plugin:LiveViewPlugin": lambda _: True,
}


class Plugin:
    """A server makes one instance of each plugin, and calls its methods in the order below."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def manifest_kinds(self) -> Iterable[ManifestKind]:
        """The kinds of document that it reads from --graph. `pyruntime check` calls only this."""
        return ()

    def routes(self, service: Service, port: Port) -> Iterable[Route]:
        """The routes that it adds to the HTTP port."""
        return ()

    def address(self) -> Address | None:
        """The address of an endpoint of its own. If that is the HTTP port, it takes that over."""
        return None

    def endpoint(self, port: Port, service: Service, protocol: Routes) -> Endpoint:
        """The endpoint at `address`. It may pass requests on to `protocol`, the usual routes."""
        raise NotImplementedError

    def open(self, service: Service, plugins: Sequence[Plugin]) -> None:
        """Called before the models load. Raises ConfigError."""

    def start(self) -> None:
        """Called when the models have loaded, before the first request. Raises ConfigError."""

    async def drain(self, timeout_s: float) -> None:
        """Stops taking requests, as the endpoints do. The server must exit within `timeout_s`."""

    async def stop(self) -> None:
        """Called when everything has drained, before the models are unloaded."""

    async def close(self) -> None:
        """Called last, even if the server failed to start."""


def lazy(name: str) -> Callable[..., Any]:
    """The function or class `MODULE:NAME` of this package, imported only when it is called."""
    return lambda *args: pkgutil.resolve_name(f"pyruntime.{name}")(*args)


def load_plugins(options: Options) -> list[Plugin]:
    return [lazy(name)(options) for name, is_wanted in PLUGINS.items() if is_wanted(options)]


def manifest_kinds(plugins: Iterable[Plugin]) -> list[ManifestKind]:
    return [kind for plugin in plugins for kind in plugin.manifest_kinds()]
