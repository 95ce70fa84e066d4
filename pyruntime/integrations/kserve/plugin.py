"""Attaches KServe's manifests, its V1 routes and its graph router to the server."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pyruntime.integrations.kserve import SWITCH_ANNOTATION
from pyruntime.plugins import Plugin, lazy
from pyruntime.repository.sources.manifests.kinds import ManifestKind

if TYPE_CHECKING:
    from pyruntime.frontends.http.routing import Route, Routes
    from pyruntime.frontends.port import Endpoint, Port
    from pyruntime.options.fields import Address
    from pyruntime.service import Service


class KServePlugin(Plugin):
    def manifest_kinds(self) -> Iterable[ManifestKind]:
        yield ManifestKind(
            "InferenceGraph",
            "serving.kserve.io/v1alpha1",
            read_graph=lazy("integrations.kserve.definition:read"),
            unique_prefix="Inference",
            annotations=(SWITCH_ANNOTATION,),
            read_graph_json=lazy("integrations.kserve.definition:graph_json_document"),
        )
        yield ManifestKind(
            "InferenceService",
            "serving.kserve.io/v1beta1",
            read_model=lazy("integrations.kserve.inference_service:read"),
            unique_prefix="Inference",
            stop_annotation="serving.kserve.io/stop",
        )

    def routes(self, service: Service, port: Port) -> Iterable[Route]:
        from pyruntime.integrations.kserve.v1_routes import v1_routes

        return v1_routes(service)

    def address(self) -> Address | None:
        return None if self.options.repository.graph_json is None else self.options.http

    def endpoint(self, port: Port, service: Service, protocol: Routes) -> Endpoint:
        from pyruntime.integrations.kserve.router_endpoint import router_listener

        return router_listener(port, self.options, service, protocol)
