"""Draws an ensemble, even one that is miswired or whose steps are not loaded."""

from collections import defaultdict

from msgspec.structs import replace

from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import diagram
from pyruntime.graphs.diagram import INPUT, Diagram, Edge, Node, Tensor
from pyruntime.graphs.ensemble.wiring import Wiring
from pyruntime.graphs.steps import Models, config_of


def draw(config: ModelConfig, models: Models) -> Diagram:
    wiring = Wiring(config)
    drawing = diagram.begin(config.name, "ensemble")
    origins = {tensor.name: (INPUT, tensor) for tensor in diagram.inputs_of(config)}
    reads: dict[int, dict[str, str]] = {}
    for step in wiring.steps:
        node = drawing.add(Node("model", wiring.label(step), step.model, step.version))
        declared = diagram.outputs_of(config_of(models, step.model, step.version))
        for name, tensor in step.outputs.items():
            origins[tensor] = node, diagram.named(name, declared)
        reads[node] = step.inputs
    reads[drawing.add(Node("output", "output"))] = {one.name: one.name for one in config.output}

    carried: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
    for target, tensors in reads.items():
        for name, tensor in tensors.items():
            if tensor in origins:
                source, given = origins[tensor]
                renamed = "" if name == given.name else name
                alias = "" if tensor in (name, given.name) else tensor
                carried[source, target].append(replace(given, renamed=renamed, alias=alias))
    drawing.edges.extend(Edge(*ends, tuple(tensors)) for ends, tensors in carried.items())
    return drawing
