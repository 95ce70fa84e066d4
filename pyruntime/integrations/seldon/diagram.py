"""Draws a pipeline, with the pipelines that feed it."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import diagram
from pyruntime.graphs.diagram import INPUT, Diagram, Edge, Node, Tensor
from pyruntime.graphs.steps import Models, config_of
from pyruntime.integrations.seldon.pipeline import INPUTS, JoinSpec, Pipeline, Source


def draw(
    pipeline: Pipeline, config: ModelConfig, local: Collection[str], models: Models
) -> Diagram:
    """The steps that are not `local` are called through Kafka."""
    drawing = diagram.begin(pipeline.name, "Pipeline")
    indices = {"": INPUT}
    for step in pipeline.steps:
        node = Node("model", step.name, step.name, batch_rows=step.batch_rows)
        if step.name not in local:
            node = replace(node, kind="remote", model="")
        indices[step.name] = drawing.add(_with_join(node, step.join_spec))
    join_specs = {indices[step.name]: step.join_spec for step in pipeline.steps}
    if pipeline.output:
        output = drawing.add(_with_join(Node("output", "output"), pipeline.output))
        join_specs[output] = pipeline.output

    request = diagram.inputs_of(config)
    for target, spec in join_specs.items():
        taken = {one.name for one in config_of(models, drawing.nodes[target].model).input}
        for source in spec.references:
            given = _given(source, models)
            if not source.stream.step:  # the request, of which each step takes what it knows
                given = [t for t in request if source.tensors or source.renamed(t.name) in taken]
            drawing.edges.append(_edge(indices[source.stream.step], target, spec, source, given))
    if pipeline.input:
        _add_feeds(drawing, pipeline.input, models)
    return drawing


def _add_feeds(drawing: Diagram, spec: JoinSpec, models: Models) -> None:
    drawing.nodes[INPUT] = _with_join(drawing.nodes[INPUT], spec)
    for source in spec.references:
        pipeline, step, _ = source.stream
        feed = drawing.add(Node("feed", f"{pipeline}.{step}" if step else pipeline, pipeline))
        drawing.edges.append(_edge(feed, INPUT, spec, source, _given(source, models)))


def _given(source: Source, models: Models) -> Sequence[Tensor]:
    config = config_of(models, source.stream.owner)
    return diagram.inputs_of(config) if source.stream.side == INPUTS else diagram.outputs_of(config)


def _edge(
    origin: int, target: int, spec: JoinSpec, source: Source, given: Sequence[Tensor]
) -> Edge:
    names = source.tensors or dict.fromkeys([*(one.name for one in given), *source.renames])
    named = (diagram.named(name, given) for name in names)
    tensors = (replace(one, renamed=source.renames.get(one.name, "")) for one in named)
    is_trigger = any(source is one for one in spec.triggers)
    of_inputs = source.stream.side == INPUTS and origin != INPUT
    return Edge(
        origin,
        target,
        tuple(tensors),
        takes_rest=not source.tensors,
        is_trigger=is_trigger,
        of_inputs=of_inputs,
        label=diagram.note_of({"trigger": is_trigger, "its inputs": of_inputs}),
    )


def _with_join(node: Node, spec: JoinSpec) -> Node:
    join, triggers_join = spec.join.value, spec.triggers_join.value
    window = f" in {spec.window_us // 1000} ms" if join == "outer" else ""
    notes = {
        f"{join} join{window}": len(spec.sources) > 1,
        f"{triggers_join} join of triggers": len(spec.triggers) > 1,
        f"batches of {node.batch_rows}": node.batch_rows > 0,
    }
    return replace(node, join=join, triggers_join=triggers_join, note=diagram.note_of(notes))
