"""Reads a Pipeline manifest, with the references by which it names streams and tensors. It refuses
what Seldon's schema and scheduler do.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial

from pyruntime.config.errors import choices
from pyruntime.graphs.ir import Join
from pyruntime.graphs.manifest_document import Document, Part
from pyruntime.integrations.seldon.pipeline import (
    INPUTS,
    OUTPUTS,
    JoinSpec,
    Pipeline,
    Source,
    Step,
    Stream,
)

# Seldon now refuses underscores, but its own samples have them.
_NAME = re.compile(r"[a-z0-9]([-_a-z0-9]*[a-z0-9])?")
_DEFAULT_WINDOW_MS = 60_000
_UINT32_MAX = 2**32 - 1
_COMMON = ("joinWindowMs", "tensorMap")  # the fields of a step, of `output` and of `input`
_STEP_FIELDS = ("name", "inputs", "inputsJoinType", "triggers", "triggersJoinType", "batch")

_Reference = tuple[Stream, str]  # with a tensor's name, which is empty for all of them
_Resolver = Callable[[Part], _Reference]
_Renames = dict[Stream, dict[str, str]]
_Parts = tuple[str, str, list[str]]  # of a reference: a pipeline, its step if any, and the rest

_TAIL = "alone, or followed by .inputs or .outputs, and then perhaps by .TENSOR"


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
    pipeline.refuse_cycles()
    return pipeline


def _steps_by_name(pipeline: str, listed: Part) -> dict[str, Part]:
    steps: dict[str, Part] = {}
    for step in listed.elements():
        if not step["name"].is_given:
            step.only(*_STEP_FIELDS, *_COMMON)  # it may be misspelt
        if not (name := step["name"].text()):
            step["name"].refuse("this is empty; a step has the name of the model that it calls")
        step = step.about(f"step {name!r}").only(*_STEP_FIELDS, *_COMMON)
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
    resolve = partial(_internal_reference, pipeline, names)
    sources = _own_sources(pipeline, step, "inputs", resolve)
    triggers = _sources(step["triggers"], resolve, {})
    batch = step["batch"].only("size", "windowMs", "rolling")
    rows = _number(batch["size"])
    window_us = 1000 * _number(batch["windowMs"])
    batch["rolling"].boolean(False)  # Seldon accepts it, and does not use it
    join_spec = _join_spec(step, "inputsJoinType", sources, triggers)
    rows = rows if len(sources) == 1 else 0
    return Step(step["name"].text(), join_spec, rows, window_us, step["name"])


def _output(pipeline: str, steps: Collection[str], output: Part) -> JoinSpec:
    output.only("steps", "stepsJoin", *_COMMON)
    resolve = partial(_internal_reference, pipeline, steps)
    sources = _own_sources(pipeline, output, "steps", resolve)
    return _join_spec(output, "stepsJoin", sources, ())


def _input(pipeline: str, given: Part) -> JoinSpec:
    given.only("externalInputs", "joinType", "externalTriggers", "triggersJoinType", *_COMMON)
    renames = _renames(given["tensorMap"], _external_parts)
    sources = _sources(given["externalInputs"], _external_reference, renames)
    if not sources:
        given["externalInputs"].refuse("list at least one pipeline here, or remove spec.input")
    triggers = _sources(given["externalTriggers"], _external_reference, {})
    for source in sources + triggers:
        if source.stream.pipeline == pipeline:
            source.part.refuse(f"{source.part.value!r} would feed the pipeline to itself for ever")
    return _join_spec(given, "joinType", sources, triggers)


def _own_sources(pipeline: str, owner: Part, field: str, resolve: _Resolver) -> tuple[Source, ...]:
    """An empty list means all the pipeline's inputs."""
    renames = _renames(owner["tensorMap"], partial(_internal_parts, pipeline))
    inputs = Stream(pipeline, "", INPUTS)
    default = Source(inputs, (), renames.get(inputs, {}), owner[field])
    return _sources(owner[field], resolve, renames) or (default,)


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
    join = Join(part.choice(*(one.value for one in Join), default="inner"))
    return join if len(sources) > 1 else Join.INNER


def _number(part: Part) -> int:
    return part.integer(0, high=_UINT32_MAX)


def _internal_reference(pipeline: str, names: Collection[str], part: Part) -> _Reference:
    """A reference to one of `names`, which are steps, and perhaps the pipeline itself."""
    name, *tail = words = _words(part, "a step's name")
    if not all(words) or not _is_tail(tail):
        part.refuse(f"{part.value!r} is not a reference; write a step's name {_TAIL}")
    if name not in names:
        part.refuse(f"{part.value!r} names no step of this pipeline; {choices(name, names)}")
    side, *tensor = tail or [INPUTS if name == pipeline else OUTPUTS]
    return Stream(pipeline, "" if name == pipeline else name, side), "".join(tensor)


def _external_reference(part: Part) -> _Reference:
    words = _words(part, "a pipeline's name")
    pipeline, step, tail = _external_parts(words)
    if not all(words) or not _is_tail(tail):
        part.refuse(
            f"{part.value!r} is not a reference to a pipeline; "
            f"write PIPELINE or PIPELINE.step.STEP {_TAIL}"
        )
    side, *tensor = tail or [OUTPUTS]
    return Stream(pipeline, step, side), "".join(tensor)


def _renames(tensor_map: Part, split: Callable[[list[str]], _Parts]) -> _Renames:
    """As in Seldon, a key that can match no tensor is ignored."""
    renames: _Renames = defaultdict(dict)
    for key, part in tensor_map.entries().items():
        if not (name := part.text("")):
            part.refuse("the tensor's new name is empty")
        pipeline, step, tail = split(key.split("."))
        if len(tail) > 1:
            renames[Stream(pipeline, step, tail[0])][".".join(tail[1:])] = name
    return renames


def _sources(references: Part, resolve: _Resolver, renames: _Renames) -> tuple[Source, ...]:
    """One for each stream that the list refers to, in the order of their first references."""
    firsts: dict[Stream, Part] = {}
    tensors: dict[Stream, list[str]] = defaultdict(list)
    for part in references.elements():
        stream, tensor = resolve(part)
        firsts.setdefault(stream, part)
        if tensor:
            tensors[stream].append(tensor)
    return tuple(
        Source(stream, tuple(dict.fromkeys(tensors[stream])), renames.get(stream, {}), part)
        for stream, part in firsts.items()
    )


def _words(part: Part, expected: str) -> list[str]:
    if not (text := part.text("")).strip():
        part.refuse(f"this reference is empty; write {expected}, or remove it")
    return text.split(".")


def _internal_parts(pipeline: str, words: list[str]) -> _Parts:
    return pipeline, "" if words[0] == pipeline else words[0], words[1:]


def _external_parts(words: list[str]) -> _Parts:
    if len(words) > 2 and words[1] == "step":
        return words[0], words[2], words[3:]
    return words[0], "", words[1:]


def _is_tail(tail: list[str]) -> bool:
    return not tail or (tail[0] in (INPUTS, OUTPUTS) and len(tail) <= 2)
