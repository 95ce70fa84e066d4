"""Attaches Seldon's manifests and its routes for pipelines to the server."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pyruntime.integrations.seldon.results import Results
from pyruntime.integrations.seldon.settings import Settings
from pyruntime.plugins import Plugin
from pyruntime.repository.sources.manifests.kinds import ManifestKind

if TYPE_CHECKING:
    from pyruntime.frontends.http.routing import Route
    from pyruntime.frontends.port import Port
    from pyruntime.graphs.definition import Definition
    from pyruntime.graphs.manifest_document import Document
    from pyruntime.options import Options
    from pyruntime.repository.sources.manifests.artifact import Artifact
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
        yield ManifestKind("Pipeline", _API_VERSION, read_graph=self._read_pipeline)
        yield ManifestKind("Model", _API_VERSION, read_model=_read_model)

    def routes(self, service: Service, port: Port) -> Iterable[Route]:
        from pyruntime.integrations.seldon.routes import pipeline_routes

        return pipeline_routes(service, port, self.settings.results)

    def _read_pipeline(self, document: Document) -> Definition:
        from pyruntime.integrations.seldon import definition

        return definition.read(document, self.settings)


def _read_model(document: Document) -> Artifact:
    from pyruntime.integrations.seldon import model_manifest

    return model_manifest.read(document)
