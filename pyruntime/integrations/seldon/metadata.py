"""A pipeline declares no tensors, so its metadata is what its steps' models tell of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from pyruntime.config.schema import Message, ModelConfig
from pyruntime.config.tensors import client_shape
from pyruntime.graphs.ir import Join
from pyruntime.graphs.steps import Models, config_of
from pyruntime.integrations.seldon.pipeline import INPUTS, Pipeline, Source

PLATFORM = "seldon_pipeline"


def describe(pipeline: Pipeline, models: Models) -> ModelConfig:
    steps = [step for step in pipeline.steps if step.name in models]  # others are on their topics
    latest = {step.name: config_of(models, step.name) for step in steps}
    config = ModelConfig(name=pipeline.name, platform=PLATFORM)
    inputs: dict[str, dict[str, object]] = {}
    for step in steps:
        model = latest[step.name]
        for source in step.inlet.sources:
            if source.stream == pipeline.inputs():
                others = [one for one in step.inlet.sources if one is not source]
                filled = {name for one in others for name, _ in _brought(one, latest)}
                for tensor in model.input:
                    if tensor.name not in filled and (name := _given_as(source, tensor.name)):
                        inputs.setdefault(name, _form_of(tensor, model))
    for name, tensor_form in inputs.items():
        config.input.add(name=name, **tensor_form)
    if output := pipeline.output:
        outputs = [one for source in output.sources for one in _brought(source, latest)]
        for name, tensor_form in dict(outputs).items() if output.join is Join.ANY else outputs:
            config.output.add(name=name, **tensor_form)
    return config


def _given_as(source: Source, name: str) -> str | None:
    """The tensor that `source` would deliver under this name."""
    candidates = (*source.renames, name)
    return next((c for c in candidates if source.takes(c) and source.renamed(c) == name), None)


def _brought(
    source: Source, models: Mapping[str, ModelConfig]
) -> Iterator[tuple[str, dict[str, object]]]:
    if model := models.get(source.stream.step):
        for tensor in model.input if source.stream.side == INPUTS else model.output:
            if source.takes(tensor.name):
                yield source.renamed(tensor.name), _form_of(tensor, model)


def _form_of(tensor: Message, model: ModelConfig) -> dict[str, object]:
    return {"data_type": tensor.data_type, "dims": client_shape(tensor, model)}
