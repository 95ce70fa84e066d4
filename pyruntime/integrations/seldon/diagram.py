"""Draws a pipeline, with the pipelines that feed it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from pyruntime.graphs import diagram, ir
from pyruntime.graphs.diagram import INPUT, Diagram, Edge, Node, Tensor
from pyruntime.graphs.steps import Models, config_of
from pyruntime.integrations.seldon.metadata import describe
from pyruntime.integrations.seldon.pipeline import INPUTS, Inlet, Pipeline, Source

_JOINS: dict[ir.Join, diagram.Join] = {
    ir.Join.INNER: "inner",
    ir.Join.OUTER: "outer",
    ir.Join.ANY: "any",
}


def draw(pipeline: Pipeline, local_steps: Collection[str], models: Models) -> Diagram:
    """The steps that are not local are called through Kafka."""
    drawing = diagram.begin(pipeline.name, "Pipeline")
    places = {"": INPUT}
    for step in pipeline.steps:
        node = Node("model", step.name, step.name, batch_rows=step.batch_rows)
        if step.name not in local_steps:
            node = replace(node, kind="remote", model="")
        places[step.name] = drawing.add(_joining(node, step.inlet))
    inlets = {places[step.name]: step.inlet for step in pipeline.steps}
    if pipeline.output:
        inlets[drawing.add(_joining(Node("output", "output"), pipeline.output))] = pipeline.output

    request = diagram.inputs_of(describe(pipeline, models))
    for target, inlet in inlets.items():
        taken = {one.name for one in config_of(models, drawing.nodes[target].model).input}
        for source in inlet.awaited:
            given = _given(source, models)
            if not source.stream.step:  # the request, of which each step takes what it knows
                given = [t for t in request if source.tensors or source.renamed(t.name) in taken]
            drawing.edges.append(_edge(places[source.stream.step], target, inlet, source, given))
    if pipeline.input:
        _add_feeds(drawing, pipeline.input, models)
    return drawing


def _add_feeds(drawing: Diagram, inlet: Inlet, models: Models) -> None:
    drawing.nodes[INPUT] = _joining(drawing.nodes[INPUT], inlet)
    for source in inlet.awaited:
        pipeline, step, _ = source.stream
        feed = drawing.add(Node("feed", f"{pipeline}.{step}" if step else pipeline, pipeline))
        drawing.edges.append(_edge(feed, INPUT, inlet, source, _given(source, models)))


def _given(source: Source, models: Models) -> Sequence[Tensor]:
    config = config_of(models, source.stream.owner)
    return diagram.inputs_of(config) if source.stream.side == INPUTS else diagram.outputs_of(config)


def _edge(origin: int, target: int, inlet: Inlet, source: Source, given: Sequence[Tensor]) -> Edge:
    names = source.tensors or dict.fromkeys([*(one.name for one in given), *source.renames])
    tensors = (
        replace(diagram.named(name, given), renamed=source.renames.get(name, "")) for name in names
    )
    is_trigger = any(source is one for one in inlet.triggers)
    of_inputs = source.stream.side == INPUTS and origin != INPUT
    labels = {"trigger": is_trigger, "its inputs": of_inputs}
    return Edge(
        origin,
        target,
        tuple(tensors),
        takes_rest=not source.tensors,
        is_trigger=is_trigger,
        of_inputs=of_inputs,
        label=", ".join(label for label, holds in labels.items() if holds),
    )


def _joining(node: Node, inlet: Inlet) -> Node:
    join, triggers_join = _JOINS[inlet.join], _JOINS[inlet.triggers_join]
    window = f" in {inlet.window_us // 1000} ms" if join == "outer" else ""
    notes = {
        f"{join} join{window}": len(inlet.sources) > 1,
        f"{triggers_join} join of triggers": len(inlet.triggers) > 1,
        f"batches of {node.batch_rows}": node.batch_rows > 0,
    }
    note = ", ".join(note for note, holds in notes.items() if holds)
    return replace(node, join=join, triggers_join=triggers_join, note=note)
