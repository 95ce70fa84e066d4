"""A Seldon Pipeline as the repository sees it. This implements `graphs.definition.Definition`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pyruntime.config.errors import ConfigError
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir
from pyruntime.graphs.definition import Definition, Scope
from pyruntime.graphs.manifest_document import Document, Part
from pyruntime.graphs.steps import Models, cycle_problems
from pyruntime.integrations.seldon.compiler import compile_pipeline
from pyruntime.integrations.seldon.dataflow import refuse_loops
from pyruntime.integrations.seldon.external_inputs import dangling_references
from pyruntime.integrations.seldon.pipeline import Pipeline
from pyruntime.integrations.seldon.pipeline_manifest import read_pipeline
from pyruntime.integrations.seldon.settings import Settings
from pyruntime.integrations.seldon.signatures import describe, tensor_mismatches
from pyruntime.integrations.seldon.stateful_steps import refuse_stateful_steps

if TYPE_CHECKING:
    from pyruntime.graphs.diagram import Diagram


@dataclass(frozen=True)
class PipelineDefinition:
    name: str
    steps: Mapping[str, Part]
    sources: Mapping[str, Part]
    pipeline: Pipeline
    settings: Settings

    def compile(self, scope: Scope) -> tuple[ModelConfig, ir.Graph]:
        definitions = {name: _with_all_steps(one) for name, one in scope.definitions.items()}
        whole = _with_all_steps(self)
        steps_of = {name: one.steps for name, one in definitions.items()}
        if problem := "".join(cycle_problems(whole, steps_of)):
            raise ConfigError(problem)
        refuse_loops(whole, definitions)
        refuse_stateful_steps(self.pipeline, scope)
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


def read(document: Document, settings: Settings) -> PipelineDefinition:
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
