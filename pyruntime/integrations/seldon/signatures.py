"""What a pipeline's steps declare that its wiring does not give them, or take from them."""

from __future__ import annotations

from collections.abc import Iterator

from pyruntime.config.schema import Message
from pyruntime.graphs.steps import Models, config_of, input_misfits
from pyruntime.integrations.seldon.pipeline import OUTPUTS, Pipeline, Source


def misfits(pipeline: Pipeline, models: Models) -> Iterator[str]:
    def outputs_of(source: Source) -> dict[str, Message]:
        """Empty if they cannot be told."""
        step = source.stream.step if source.stream.side == OUTPUTS else ""
        return {tensor.name: tensor for tensor in config_of(models, step).output}

    for inlet in pipeline.inlets.values():
        for source in inlet.awaited:
            outputs = outputs_of(source)
            for name in source.tensors if outputs else ():
                if name not in outputs:
                    yield f"step {source.stream.step!r} has no output {name!r}"
    for step in pipeline.steps:
        sources = step.inlet.sources
        brought = {
            source.renamed(name): (tensor.data_type, tensor.dims)
            for source in sources
            for name, tensor in outputs_of(source).items()
            if source.takes(name)
        }
        is_all = all(map(outputs_of, sources))
        yield from input_misfits(step.name, config_of(models, step.name), brought, is_all)
