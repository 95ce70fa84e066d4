"""A Seldon Pipeline as the repository sees it, and the checks that need its models or others."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir
from pyruntime.graphs.definition import Definition, Scope
from pyruntime.graphs.manifest_document import Document, Part
from pyruntime.graphs.steps import Models
from pyruntime.integrations.seldon.compiler import compile_pipeline, dangling_references
from pyruntime.integrations.seldon.pipeline import Pipeline, reachable, steps_downstream_of
from pyruntime.integrations.seldon.pipeline_manifest import read_pipeline
from pyruntime.integrations.seldon.settings import Settings
from pyruntime.integrations.seldon.signatures import describe, tensor_mismatches

if TYPE_CHECKING:
    from pyruntime.graphs.diagram import Diagram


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
        return describe(self.pipeline, scope.models), graph

    def tensor_mismatches(self, models: Models) -> Iterator[str]:
        return tensor_mismatches(self.pipeline, models)

    def draw(self, models: Models) -> Diagram:
        from pyruntime.integrations.seldon.diagram import draw

        return draw(self.pipeline, self.steps, models)

    def warnings(self, definitions: Mapping[str, Definition]) -> Iterator[str]:
        for name, part in self.sources.items():
            if isinstance(source := definitions.get(name), PipelineDefinition):
                yield from dangling_references(source.pipeline, self.pipeline)
            else:
                yield part.locate(f"{part.value!r} is from {name!r}, which is no pipeline here")


def read(settings: Settings, document: Document) -> PipelineDefinition:
    pipeline = read_pipeline(document)
    # A step that is called through its topics may be on any server.
    steps = {} if settings.has_remote_steps else _steps_of(pipeline)
    sources: dict[str, Part] = {}
    for source in pipeline.input.references if pipeline.input else ():
        sources.setdefault(source.stream.pipeline, source.part)
    return PipelineDefinition(pipeline.name, steps, sources, pipeline, settings)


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
    before = reachable(fed.name, triggered)
    for source, part in fed.sources.items():
        if source in before:
            path = [source]
            while path[-1] != fed.name:
                path.append(before[path[-1]])
            loop = " -> ".join([*reversed(path), fed.name])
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
        for step in steps_downstream_of(batched, pipeline):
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
