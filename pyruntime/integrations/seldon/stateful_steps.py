"""Refuses a step with sequence batching where the pipeline would mix or reorder its sequences."""

from __future__ import annotations

from pyruntime.graphs.definition import Scope
from pyruntime.integrations.seldon.dataflow import steps_downstream_of
from pyruntime.integrations.seldon.pipeline import Pipeline


def refuse_stateful_steps(pipeline: Pipeline, scope: Scope) -> None:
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
