"""Reads a Pipeline manifest, and refuses what Seldon's schema and scheduler do."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import partial

from pyruntime.graphs.ir import Join
from pyruntime.graphs.manifest_document import Document, Part
from pyruntime.integrations.seldon import references
from pyruntime.integrations.seldon.dataflow import refuse_cycles
from pyruntime.integrations.seldon.pipeline import INPUTS, JoinSpec, Pipeline, Source, Step, Stream

# Seldon now refuses underscores, but its own samples have them.
_NAME = re.compile(r"[a-z0-9]([-_a-z0-9]*[a-z0-9])?")
_DEFAULT_WINDOW_MS = 60_000
_UINT32_MAX = 2**32 - 1
_JOINS = {"inner": Join.INNER, "outer": Join.OUTER, "any": Join.ANY}
_STEP_FIELDS = (
    "name",
    "inputs",
    "inputsJoinType",
    "triggers",
    "triggersJoinType",
    "joinWindowMs",
    "tensorMap",
    "batch",
)
_OUTPUT_FIELDS = ("steps", "stepsJoin", "joinWindowMs", "tensorMap")
_INPUT_FIELDS = (
    "externalInputs",
    "joinType",
    "externalTriggers",
    "triggersJoinType",
    "joinWindowMs",
    "tensorMap",
)


def read_pipeline(document: Document) -> Pipeline:
    name = document.name
    if not _NAME.fullmatch(name):
        document.root["metadata"]["name"].refuse(
            "a pipeline's name has only lower-case letters, digits, '-' and '_', "
            "and starts and ends with a letter or a digit"
        )
    spec = document.spec.required()
    spec.only("steps", "output", "input", "allowCycles", "maxStepRevisits", "dataflow")
    spec["dataflow"].only("cleanTopicsOnDelete")["cleanTopicsOnDelete"].boolean(False)
    steps = _steps_by_name(name, spec["steps"])
    names = {name, *steps}
    max_visits = _number(spec["maxStepRevisits"]) + 1
    pipeline = Pipeline(
        name,
        steps=tuple(_step(name, names, part) for part in steps.values()),
        output=_output(name, steps, spec["output"]) if spec["output"].is_given else None,
        input=_input(name, spec["input"]) if spec["input"].is_given else None,
        max_visits=min(max_visits, _UINT32_MAX) if spec["allowCycles"].boolean(False) else 0,
    )
    for join_spec in pipeline.join_specs.values():
        for source in join_spec.references:
            if source.stream == pipeline.outputs() and pipeline.output is None:
                source.part.refuse(f"{source.part.value!r} never comes: there is no spec.output")
    refuse_cycles(pipeline)
    return pipeline


def _steps_by_name(pipeline: str, listed: Part) -> dict[str, Part]:
    steps: dict[str, Part] = {}
    for step in listed.elements():
        if not step["name"].is_given:
            step.only(*_STEP_FIELDS)  # it may be misspelt
        if not (name := step["name"].text()):
            step["name"].refuse("this is empty; a step has the name of the model that it calls")
        step = step.about(f"step {name!r}").only(*_STEP_FIELDS)
        if name == pipeline:
            step["name"].refuse("a step cannot have its pipeline's name; rename the pipeline")
        if name in steps:
            step["name"].refuse(
                f"this step is repeated, from {steps[name].location}; "
                "to call a model twice, load it under a second name"
            )
        steps[name] = step
    if not steps:
        listed.refuse("a pipeline needs at least one step")
    return steps


def _step(pipeline: str, names: Collection[str], step: Part) -> Step:
    resolve = partial(references.internal, pipeline, names)
    sources = _internal_sources(pipeline, step, step["inputs"], resolve)
    triggers = references.sources(step["triggers"], resolve, {})
    batch = step["batch"].only("size", "windowMs", "rolling")
    rows = _number(batch["size"])
    window_us = 1000 * _number(batch["windowMs"])
    batch["rolling"].boolean(False)  # Seldon accepts it, and does not use it
    join_spec = _join_spec(step, "inputsJoinType", sources, triggers)
    rows = rows if len(sources) == 1 else 0
    return Step(step["name"].text(), join_spec, rows, window_us, step["name"])


def _output(pipeline: str, steps: Collection[str], output: Part) -> JoinSpec:
    output.only(*_OUTPUT_FIELDS)
    resolve = partial(references.internal, pipeline, steps)
    sources = _internal_sources(pipeline, output, output["steps"], resolve)
    return _join_spec(output, "stepsJoin", sources, ())


def _input(pipeline: str, given: Part) -> JoinSpec:
    given.only(*_INPUT_FIELDS)
    renames = references.external_renames(given["tensorMap"])
    sources = references.sources(given["externalInputs"], references.external, renames)
    if not sources:
        given["externalInputs"].refuse("list at least one pipeline here, or remove spec.input")
    triggers = references.sources(given["externalTriggers"], references.external, {})
    for source in sources + triggers:
        if source.stream.pipeline == pipeline:
            source.part.refuse(f"{source.part.value!r} would feed the pipeline to itself for ever")
    return _join_spec(given, "joinType", sources, triggers)


def _internal_sources(
    pipeline: str, owner: Part, listed: Part, resolve: references.Resolver
) -> tuple[Source, ...]:
    """An empty list means all the pipeline's inputs."""
    renames = references.internal_renames(pipeline, owner["tensorMap"])
    inputs = Stream(pipeline, "", INPUTS)
    default = Source(inputs, (), renames.get(inputs, {}), listed)
    return references.sources(listed, resolve, renames) or (default,)


def _join_spec(
    owner: Part, join_field: str, sources: tuple[Source, ...], triggers: tuple[Source, ...]
) -> JoinSpec:
    return JoinSpec(
        sources,
        _join(owner[join_field], sources),
        triggers,
        _join(owner["triggersJoinType"], triggers),
        window_us=1000 * (_number(owner["joinWindowMs"]) or _DEFAULT_WINDOW_MS),
        has_window=_number(owner["joinWindowMs"]) != 0,
    )


def _join(part: Part, sources: tuple[Source, ...]) -> Join:
    join = _JOINS[part.choice(*_JOINS, default="inner")]
    return join if len(sources) > 1 else Join.INNER


def _number(part: Part) -> int:
    return part.integer(0, high=_UINT32_MAX)
