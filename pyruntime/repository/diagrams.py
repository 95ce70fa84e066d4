"""The diagrams of a repository's graphs."""

from __future__ import annotations

from collections import defaultdict

from msgspec.structs import replace

from pyruntime.graphs import ir
from pyruntime.graphs.diagram import Diagram
from pyruntime.graphs.ensemble import diagram as ensemble_diagram
from pyruntime.graphs.steps import Models
from pyruntime.repository.catalog import Catalog, Version
from pyruntime.repository.model_spec import ModelSpec


def draw(draft: ModelSpec, models: Models) -> Diagram:
    if draft.definition:
        return draft.definition.draw(models)
    return ensemble_diagram.draw(draft.config, models)


def draw_served(draft: ModelSpec, catalog: Catalog, version: Version | None) -> Diagram:
    """With no `version`, the graph is not serving, and its steps have no `place`."""
    models = {
        name: {number: one.config for number, one in entry.versions.items()}
        for name, entry in catalog.items()
    }
    diagram = draw(draft, models)
    if version and version.graph:
        _place_steps(diagram, version.graph)
    return diagram


def step_places(graph: ir.Graph) -> list[int]:
    """A host that has no metric only routes."""
    return [
        place
        for place, node in enumerate(graph.nodes)
        if isinstance(node, ir.CallNode) or (isinstance(node, ir.CallbackNode) and node.metric)
    ]


def _place_steps(diagram: Diagram, graph: ir.Graph) -> None:
    """A step that is inlined several times comes in the same order in both."""
    places = defaultdict(list)
    for place in step_places(graph):
        node = graph.nodes[place]
        places[node.metric or ("", node.label)].append(place)
    for index, step in enumerate(diagram.nodes):
        if step.is_step and places[step.group, step.label]:  # a fused one has no place
            diagram.nodes[index] = replace(step, place=places[step.group, step.label].pop(0))
