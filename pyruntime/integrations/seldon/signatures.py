"""Infers a pipeline's inputs and outputs from its steps' models, and checks that they fit."""

from __future__ import annotations

from collections.abc import Iterator

from pyruntime.config.schema import Message, ModelConfig
from pyruntime.graphs.ir import Join
from pyruntime.graphs.steps import DeclaredTensor, Models, Signature, config_of, input_mismatches
from pyruntime.integrations.seldon.pipeline import INPUTS, OUTPUTS, Pipeline, Source

PLATFORM = "seldon_pipeline"


def describe(pipeline: Pipeline, models: Models) -> ModelConfig:
    """A step that is called through Kafka may have no model here, and then adds nothing."""
    inputs: dict[str, DeclaredTensor] = {}
    for step in pipeline.steps:
        sources = step.join_spec.sources
        for source in sources:
            if source.stream == pipeline.inputs():
                filled = {t.name for s in sources if s is not source for t in _carried(s, models)}
                for tensor in Signature.of(models, step.name).inputs:
                    if tensor.name not in filled and (name := _name_at_source(source, tensor.name)):
                        inputs.setdefault(name, tensor._replace(name=name))
    outputs: list[DeclaredTensor] = []
    if output := pipeline.output:
        outputs = [tensor for source in output.sources for tensor in _carried(source, models)]
        if output.join is Join.ANY:
            outputs = list({tensor.name: tensor for tensor in outputs}.values())
    return Signature(tuple(inputs.values()), tuple(outputs)).as_config(pipeline.name, PLATFORM)


def _name_at_source(source: Source, name: str) -> str | None:
    """The tensor that `source` would deliver under this name."""
    candidates = (*source.renames, name)
    return next((c for c in candidates if source.takes(c) and source.renamed(c) == name), None)


def _carried(source: Source, models: Models) -> Iterator[DeclaredTensor]:
    inputs, outputs = Signature.of(models, source.stream.step)
    for tensor in inputs if source.stream.side == INPUTS else outputs:
        if source.takes(tensor.name):
            yield tensor._replace(name=source.renamed(tensor.name))


def tensor_mismatches(pipeline: Pipeline, models: Models) -> Iterator[str]:
    def outputs_of(source: Source) -> dict[str, Message]:
        """Empty if they are not known."""
        step = source.stream.step if source.stream.side == OUTPUTS else ""
        return {tensor.name: tensor for tensor in config_of(models, step).output}

    for spec in pipeline.join_specs.values():
        for source in spec.references:
            outputs = outputs_of(source)
            for name in source.tensors if outputs else ():
                if name not in outputs:
                    yield f"step {source.stream.step!r} has no output {name!r}"
    for step in pipeline.steps:
        sources = step.join_spec.sources
        given = {
            source.renamed(name): (tensor.data_type, tensor.dims)
            for source in sources
            for name, tensor in outputs_of(source).items()
            if source.takes(name)
        }
        is_complete = all(map(outputs_of, sources))
        yield from input_mismatches(step.name, config_of(models, step.name), given, is_complete)
