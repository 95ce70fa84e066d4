"""Draws a graph of any dialect, for the live view, the graph route and `pyruntime check --draw`."""

from collections import defaultdict

from msgspec.structs import replace

from pyruntime.graphs import ir
from pyruntime.graphs.diagram import Diagram
from pyruntime.graphs.ensemble import diagram as ensemble_diagram
from pyruntime.graphs.steps import Models
from pyruntime.repository.catalog import Catalog, serving_configs
from pyruntime.repository.loaded_version import LoadedVersion
from pyruntime.repository.model_spec import ModelSpec


def draw(spec: ModelSpec, models: Models) -> Diagram:
    if spec.definition:
        return spec.definition.draw(models)
    return ensemble_diagram.draw(spec.config, models)


def draw_served(spec: ModelSpec, catalog: Catalog, version: LoadedVersion | None) -> Diagram:
    """With no `version`, the graph is not serving, and its steps have no `place`."""
    diagram = draw(spec, serving_configs(catalog))
    if version and version.graph:
        _link_steps(diagram, version.graph)
    return diagram


def step_indices(graph: ir.Graph) -> list[int]:
    """The indices of the nodes that are steps. A callback node with no metric only routes."""
    return [
        index
        for index, node in enumerate(graph.nodes)
        if isinstance(node, ir.CallNode) or (isinstance(node, ir.CallbackNode) and node.metric)
    ]


def _link_steps(diagram: Diagram, graph: ir.Graph) -> None:
    """Gives each step its node's index. The copies of an inlined step are in the same order."""
    indices = defaultdict(list)
    for index in step_indices(graph):
        node = graph.nodes[index]
        indices[node.metric or ("", node.label)].append(index)
    for position, step in enumerate(diagram.nodes):
        if step.is_step and (free := indices[step.group, step.label]):  # a fused one has no node
            diagram.nodes[position] = replace(step, place=free.pop(0))
