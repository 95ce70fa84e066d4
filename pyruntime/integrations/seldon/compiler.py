"""Compiles a Pipeline to the graph IR. Python runs only for side steps, listeners and Kafka."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pyruntime._core import Code, Packet
from pyruntime.graphs import ir
from pyruntime.graphs.definition import Feeders
from pyruntime.graphs.ir import Join, Only
from pyruntime.integrations.seldon import dataflow, external_inputs
from pyruntime.integrations.seldon.ir_builder import IrBuilder
from pyruntime.integrations.seldon.pipeline import JoinSpec, Pipeline, Step, Stream
from pyruntime.integrations.seldon.settings import Settings, Topics

_OUTPUT = "output"


def compile_pipeline(
    pipeline: Pipeline, listeners: Sequence[Pipeline], feeders: Feeders | None, settings: Settings
) -> ir.Graph:
    builder = IrBuilder(dataflow.multiplicities(pipeline))
    taps, fed = external_inputs.taps(pipeline, listeners, feeders, settings)
    inner = (source.stream for spec in pipeline.join_specs.values() for source in spec.references)
    read_streams = {*inner, *taps}
    builder.producers[pipeline.inputs()] = 0
    step_topics = settings.topics if settings.has_remote_steps else None
    for step in pipeline.steps:
        call = _call(pipeline, step, step_topics)
        call = replace(call, batch_rows=step.batch_rows, batch_window_us=step.batch_window_us)
        index = _add_joined(builder, step.join_spec, pipeline.inputs(step.name), call, read_streams)
        builder.producers[pipeline.outputs(step.name)] = index
    _add_outputs(builder, pipeline, read_streams)
    for name in dataflow.side_steps(pipeline):
        if settings.results:
            keep = partial(settings.results.keep, pipeline.name, name)
            builder.add_callback(pipeline.outputs(name), name, keep, Only.EITHER)
        if settings.topics and not step_topics:
            publish = partial(settings.topics.publish_step, pipeline.name, name)
            builder.add_callback(pipeline.outputs(name), name, publish, Only.EITHER)
    for stream, tap in taps.items():
        builder.add_callback(stream, stream.owner, tap)
    graph = builder.graph(settings.max_backlog, pipeline.max_visits)
    return replace(graph, feeds=fed)


def _call(pipeline: Pipeline, step: Step, step_topics: Topics | None) -> ir.Node:
    """The node that yields the model's response, or its failure as `STEP : MESSAGE`."""
    if step_topics:
        is_side_step = step.name in dataflow.side_steps(pipeline)
        callback = partial(step_topics.call_step, pipeline.name, step.name, is_side_step)
        return ir.CallbackNode(label=step.name, callback=callback, metric=("", step.name))
    return ir.CallNode(
        label=step.name,
        model=step.name,
        on_error=ir.OnError.BLAME,
        carries_parameters=True,
        metric=("", step.name),
    )


def _add_joined(
    builder: IrBuilder, spec: JoinSpec, stream: Stream, node: ir.Node, read_streams: set[Stream]
) -> int:
    """Adds a node that gets `stream`, a join's result. A PassNode shares it with other readers."""
    if stream not in read_streams:
        return builder.add_join(spec, node)
    builder.producers[stream] = builder.add_join(spec, ir.PassNode(label=node.label))
    return builder.add_after(stream, node)


def _add_outputs(builder: IrBuilder, pipeline: Pipeline, read_streams: set[Stream]) -> None:
    """The caller gets the result or any step's failure, whichever comes first."""
    answer = ir.OutputNode(label=_OUTPUT)
    if pipeline.output is None:
        error = builder.add_callback(pipeline.inputs(), _OUTPUT, partial(_no_output, pipeline.name))
        builder.add_after(error, answer, Only.EITHER)
    else:
        _add_joined(builder, pipeline.output, pipeline.outputs(), answer, read_streams)
    failure = builder.add(ir.OutputNode(label=_OUTPUT, join=Join.ANY))
    for step in pipeline.steps:
        builder.connect(pipeline.outputs(step.name), failure, Only.FAILURE)


def _no_output(pipeline: str, request: Packet, _: float | None) -> ir.Outcome:
    message = (
        f"pipeline '{pipeline}' has no spec.output to answer with; its steps are running, "
        f"and their results go to /v2/pipelines/{pipeline}/results"
    )
    return 0, request.replace(tensors=(), code=Code.STEP_FAILED, message=message)
