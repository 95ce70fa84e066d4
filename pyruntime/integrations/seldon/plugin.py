"""Attaches Seldon's manifests and its routes for pipelines to the server."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from pyruntime.integrations.seldon.results import Results, Settings
from pyruntime.plugins import Plugin, lazy
from pyruntime.repository.sources.manifests.kinds import ManifestKind

if TYPE_CHECKING:
    from pyruntime.frontends.http.routing import Route
    from pyruntime.frontends.port import Port
    from pyruntime.options.fields import Options
    from pyruntime.service import Service

_API_VERSION = "mlops.seldon.io/v1alpha1"


class SeldonPlugin(Plugin):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        count, nbytes = options.pipelines.results_count, options.pipelines.results_bytes
        self.settings = Settings(
            options.pipelines.max_backlog,
            Results(count, nbytes) if count else None,
            has_remote_steps=options.kafka is not None and options.kafka.carries_steps,
        )

    def manifest_kinds(self) -> Iterable[ManifestKind]:
        read_pipeline = partial(lazy("integrations.seldon.definition:read"), self.settings)
        read_model = lazy("integrations.seldon.model_manifest:read")
        yield ManifestKind("Pipeline", _API_VERSION, read_graph=read_pipeline)
        yield ManifestKind("Model", _API_VERSION, read_model=read_model)

    def routes(self, service: Service, port: Port) -> Iterable[Route]:
        from pyruntime.integrations.seldon.routes import pipeline_routes

        return pipeline_routes(service, port, self.settings.results)
