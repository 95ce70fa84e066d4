"""A Seldon Pipeline as the repository sees it: its inputs and outputs, and the checks that need its
steps' models or the other pipelines.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pyruntime.config.schema import Message, ModelConfig
from pyruntime.graphs import ir, steps
from pyruntime.graphs.definition import Definition, Scope
from pyruntime.graphs.ir import Join
from pyruntime.graphs.manifest_document import Document, Part
from pyruntime.graphs.steps import DeclaredTensor, Models, Signature, config_of, input_mismatches
from pyruntime.integrations.seldon.compiler import compile_pipeline, dangling_references
from pyruntime.integrations.seldon.pipeline import INPUTS, OUTPUTS, Pipeline, Source
from pyruntime.integrations.seldon.pipeline_manifest import read_pipeline
from pyruntime.integrations.seldon.results import Settings

if TYPE_CHECKING:
    from pyruntime.graphs.diagram import Diagram

PLATFORM = "seldon_pipeline"


@dataclass(frozen=True)
class PipelineDefinition(Definition):
    pipeline: Pipeline
    settings: Settings

    def compile(self, scope: Scope) -> tuple[ModelConfig, ir.Graph]:
        definitions = {name: _with_all_steps(one) for name, one in scope.definitions.items()}
        whole = _with_all_steps(self)
        whole.refuse_cycle({name: one.steps for name, one in definitions.items()})
        refuse_loops(whole, definitions)
        _refuse_stateful_steps(self.pipeline, scope)
        listeners = [one.pipeline for one in scope.listeners if isinstance(one, PipelineDefinition)]
        graph = compile_pipeline(self.pipeline, listeners, scope.feeders, self.settings)
        return _describe(self.pipeline, scope.models), graph

    def tensor_mismatches(self, models: Models) -> Iterator[str]:
        def outputs_of(source: Source) -> dict[str, Message]:
            """Empty if they are not known."""
            step = source.stream.step if source.stream.side == OUTPUTS else ""
            return {tensor.name: tensor for tensor in config_of(models, step).output}

        for spec in self.pipeline.join_specs.values():
            for source in spec.references:
                outputs = outputs_of(source)
                for name in source.tensors if outputs else ():
                    if name not in outputs:
                        yield f"step {source.stream.step!r} has no output {name!r}"
        for step in self.pipeline.steps:
            sources = step.join_spec.sources
            given = {
                source.renamed(name): (tensor.data_type, tensor.dims)
                for source in sources
                for name, tensor in outputs_of(source).items()
                if source.takes(name)
            }
            is_complete = all(map(outputs_of, sources))
            yield from input_mismatches(step.name, config_of(models, step.name), given, is_complete)

    def draw(self, models: Models) -> Diagram:
        from pyruntime.integrations.seldon.diagram import draw

        return draw(self.pipeline, _describe(self.pipeline, models), self.steps, models)

    def warnings(self, definitions: Mapping[str, Definition]) -> Iterator[str]:
        for name, part in self.sources.items():
            if isinstance(source := definitions.get(name), PipelineDefinition):
                yield from dangling_references(source.pipeline, self.pipeline)
            else:
                yield part.locate(f"{part.value!r} is from {name!r}, which is no pipeline here")


def read(settings: Settings, document: Document) -> PipelineDefinition:
    pipeline = read_pipeline(document)
    # A step that is called through its topics may be on any server.
    local = {} if settings.has_remote_steps else _steps_of(pipeline)
    sources: dict[str, Part] = {}
    for source in pipeline.input.references if pipeline.input else ():
        sources.setdefault(source.stream.pipeline, source.part)
    return PipelineDefinition(pipeline.name, local, sources, pipeline, settings)


def _steps_of(pipeline: Pipeline) -> dict[str, Part]:
    return {step.name: step.part for step in pipeline.steps}


def _with_all_steps(definition: Definition) -> Definition:
    """With the steps that are called through Kafka too, since they can also close a loop."""
    if isinstance(definition, PipelineDefinition):
        return replace(definition, steps=_steps_of(definition.pipeline))
    return definition


def refuse_loops(fed: Definition, definitions: Mapping[str, Definition]) -> None:
    """Refuses a pipeline that would trigger one of its sources, by feeding or calling graphs."""
    triggered = {name: list(one.steps) for name, one in {**definitions, fed.name: fed}.items()}
    for name, one in definitions.items():
        for source in one.sources:
            triggered.setdefault(source, []).append(name)
    before = steps.reachable(fed.name, triggered)
    for source, part in fed.sources.items():
        if source in before:
            loop = " -> ".join([*steps.path_to(source, before), fed.name])
            part.refuse(f"{part.value!r} closes a loop of pipelines that nothing ends, {loop}")


def _refuse_stateful_steps(pipeline: Pipeline, scope: Scope) -> None:
    """Refuses a step with sequence batching where the pipeline would mix or reorder sequences."""
    if pipeline.input:
        for step in pipeline.steps:
            if model := _stateful_model(step.name, scope):
                step.part.refuse(
                    f"the model {model!r} has sequence_batching, but what spec.input feeds a "
                    "pipeline can come out of order or with gaps; make this a step of the pipeline "
                    "that clients call"
                )
    for batched in (step for step in pipeline.steps if step.batch_rows):
        for step in pipeline.steps_downstream_of(batched):
            if model := _stateful_model(step.name, scope):
                step.part.refuse(
                    f"the model {model!r} has sequence_batching, but the batch of step "
                    f"{batched.name!r} would give it several sequences' rows as one request; "
                    "remove that batch"
                )


def _stateful_model(name: str, scope: Scope) -> str | None:
    """The model, or one that it has as a step, that keeps state from one request to the next."""
    names = [name]
    for one in names:
        called = list(scope.definitions[one].steps) if one in scope.definitions else []
        for config in scope.models.get(one, {}).values():
            batcher = config.sequence_batching
            if config.HasField("sequence_batching") and not batcher.iterative_sequence:
                return one
            called += (step.model_name for step in config.ensemble_scheduling.step)
        names += (other for other in dict.fromkeys(called) if other not in names)
    return None


def _describe(pipeline: Pipeline, models: Models) -> ModelConfig:
    """Infers its inputs and outputs. A step behind Kafka may have no model here to infer from."""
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
