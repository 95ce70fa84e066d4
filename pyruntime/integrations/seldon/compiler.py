"""Compiles a pipeline to the graph form. Python runs only for side steps, listeners and Kafka."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pyruntime._core import Code, Packet
from pyruntime.graphs import ir
from pyruntime.graphs.feeders import Feeders
from pyruntime.graphs.ir import Join, Only
from pyruntime.integrations.seldon import feeding, flow
from pyruntime.integrations.seldon.pipeline import Pipeline, Step
from pyruntime.integrations.seldon.settings import Settings, Topics
from pyruntime.integrations.seldon.wiring import Wiring

_OUTPUT = "output"


def compile_pipeline(
    pipeline: Pipeline, listeners: Sequence[Pipeline], feeders: Feeders | None, settings: Settings
) -> ir.Graph:
    wiring = Wiring(flow.paces(pipeline))
    taps, fed = feeding.taps(pipeline, listeners, feeders, settings) if feeders else ({}, ())
    inner = (source.stream for inlet in pipeline.inlets.values() for source in inlet.awaited)
    heard = {*inner, *taps}
    wiring.yields[pipeline.inputs()] = 0
    carrier = settings.topics if settings.has_remote_steps else None
    for step in pipeline.steps:
        call = _call(pipeline, step, carrier)
        call = replace(call, batch_rows=step.batch_rows, batch_window_us=step.batch_window_us)
        _add_step(wiring, pipeline, step, call, is_overheard=pipeline.inputs(step.name) in heard)
    _add_answers(wiring, pipeline, is_overheard=pipeline.outputs() in heard)
    for name in flow.side_steps(pipeline):
        if settings.results:
            keep = ir.Host(label=name, callback=partial(settings.results.keep, pipeline.name, name))
            wiring.follow(pipeline.outputs(name), keep, Only.EITHER)
        if settings.topics and not carrier:
            publish = partial(settings.topics.publish_step, pipeline.name, name)
            wiring.follow(
                pipeline.outputs(name), ir.Host(label=name, callback=publish), Only.EITHER
            )
    for stream, callback in taps.items():
        wiring.follow(stream, ir.Host(label=stream.owner, callback=callback))
    graph = wiring.graph(settings.max_backlog, pipeline.max_visits)
    return replace(graph, feeds=fed)


def _call(pipeline: Pipeline, step: Step, carrier: Topics | None) -> ir.Node:
    """The node that yields the model's response, or its failure as `STEP : MESSAGE`."""
    if carrier:
        is_side_step = step.name in flow.side_steps(pipeline)
        callback = partial(carrier.call_step, pipeline.name, step.name, is_side_step)
        return ir.Host(label=step.name, callback=callback, metric=("", step.name))
    return ir.Call(
        label=step.name,
        model=step.name,
        on_error=ir.OnError.BLAME,
        carries_parameters=True,
        metric=("", step.name),
    )


def _add_step(
    wiring: Wiring, pipeline: Pipeline, step: Step, node: ir.Node, is_overheard: bool
) -> None:
    if is_overheard:
        sent = wiring.receive(step.inlet, ir.Pass(label=step.name))
        wiring.yields[pipeline.inputs(step.name)] = sent
        call = wiring.follow(sent, node)
    else:
        call = wiring.receive(step.inlet, node)
    wiring.yields[pipeline.outputs(step.name)] = call


def _add_answers(wiring: Wiring, pipeline: Pipeline, is_overheard: bool) -> None:
    """The caller gets the result or any step's failure, whichever comes first."""
    answer = ir.Output(label=_OUTPUT)
    if pipeline.output is None:
        excuse = ir.Host(label=_OUTPUT, callback=partial(_no_output, pipeline.name))
        wiring.follow(wiring.follow(pipeline.inputs(), excuse), answer, Only.EITHER)
    elif is_overheard:
        wiring.yields[pipeline.outputs()] = wiring.receive(pipeline.output, ir.Pass(label=_OUTPUT))
        wiring.follow(pipeline.outputs(), answer)
    else:
        wiring.receive(pipeline.output, answer)
    failure = wiring.add(ir.Output(label=_OUTPUT, join=Join.ANY))
    for step in pipeline.steps:
        wiring.connect(pipeline.outputs(step.name), failure, Only.FAILURE)


def _no_output(pipeline: str, request: Packet, _: float | None) -> ir.Outcome:
    message = (
        f"pipeline '{pipeline}' has no spec.output to answer with; its steps are running, "
        f"and their results go to /v2/pipelines/{pipeline}/results"
    )
    return 0, request.replace(tensors=(), code=Code.STEP_FAILED, message=message)
