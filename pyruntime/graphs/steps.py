"""Looks up a graph's steps among the loaded models, and checks them, whatever its dialect."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from pyruntime.config.errors import choices
from pyruntime.config.schema import Message, ModelConfig
from pyruntime.config.tensors import client_shape, type_name
from pyruntime.graphs.ir import LATEST
from pyruntime.graphs.manifest_document import Part

Models = Mapping[str, Mapping[int, ModelConfig]]  # by name, then by loaded version
StepsOf = Mapping[str, Iterable[str]]  # by the name of each graph


class Caller(Protocol):
    """A graph from a manifest, as far as the checks of its steps need it."""

    @property
    def name(self) -> str: ...

    @property
    def steps(self) -> Mapping[str, Part]:
        """The local models and graphs that it calls, each with the first field that names it."""


def config_of(models: Models, name: str, version: int = LATEST) -> ModelConfig:
    """An empty configuration if the model is not loaded."""
    versions = models.get(name, {})
    return versions.get(max(versions, default=0) if version == LATEST else version) or ModelConfig()


class DeclaredTensor(NamedTuple):
    name: str
    data_type: int
    dims: tuple[int, ...]  # with the batch's


def declared(tensors: Iterable[Message], config: ModelConfig) -> tuple[DeclaredTensor, ...]:
    """Some of a model's inputs or outputs, as its clients see them."""
    return tuple(DeclaredTensor(t.name, t.data_type, (*client_shape(t, config),)) for t in tensors)


def metadata_config(
    name: str, platform: str, inputs: Iterable[DeclaredTensor], outputs: Iterable[DeclaredTensor]
) -> ModelConfig:
    """The configuration of a schemaless graph, which only tells clients about its tensors."""
    return ModelConfig(
        name=name,
        platform=platform,
        input=[tensor._asdict() for tensor in inputs],
        output=[tensor._asdict() for tensor in outputs],
    )


def find_cycle(name: str, steps: Iterable[str], steps_of: StepsOf) -> list[str] | None:
    """The shortest path, if any, by which a graph with these steps calls itself."""
    paths = [[name]]
    seen = set()
    for path in paths:
        for step in steps_of[path[-1]] if len(path) > 1 else steps:
            if step == name:
                return [*path, name]
            if step in steps_of and step not in seen:
                seen.add(step)
                paths.append([*path, step])
    return None


def cycle_problems(definition: Caller, steps_of: StepsOf) -> Iterator[str]:
    if cycle := find_cycle(definition.name, definition.steps, steps_of):
        problem = f"graphs call each other in a loop: {' -> '.join(map(repr, cycle))}"
        yield definition.steps[cycle[1]].locate(problem)


def problems(
    definition: Caller,
    models: Models,
    failed: Collection[str] = (),
    unknown: Collection[str] = (),
) -> Iterator[str]:
    """Steps that are missing, failed or decoupled. The `unknown` models exist, but are unread."""
    for name, part in definition.steps.items():
        if name in failed:
            yield part.locate(f"the model {name!r} failed to load")
        elif models.get(name):
            if config_of(models, name).model_transaction_policy.decoupled:
                yield part.locate(
                    f"the model {name!r} is decoupled, but a step must answer exactly once; "
                    "only an ensemble in the model repository can pass a stream on"
                )
        elif name not in unknown:
            others = {*models, *failed, *unknown} - {definition.name}
            add = "add it to a model repository, or describe it in a manifest"
            hint = choices(name, others) if others else add
            yield part.locate(f"there is no model or graph named {name!r}; {hint}")


def input_mismatches(
    step: str, model: ModelConfig, given: Mapping[str, tuple[int, Sequence[int]]], is_complete: bool
) -> Iterator[str]:
    """Why a model would refuse these types and shapes. `is_complete`: no others come."""
    inputs = {tensor.name: tensor for tensor in model.input}
    for name, tensor in inputs.items():
        if name not in given:
            if is_complete and not tensor.optional:
                yield f"nothing brings step {step!r} its input {name!r}"
            continue
        datatype, dims = given[name]
        # From the last, because a batch's dimension is added or removed on the way.
        sizes = zip(reversed(dims), reversed(tensor.dims), strict=False)
        if datatype != tensor.data_type:
            yield f"step {step!r} takes {name!r} as {type_name(tensor)}, and gets another type"
        elif any(a != b and -1 not in (a, b) for a, b in sizes):
            yield f"step {step!r} takes {name!r} with dims {tensor.dims}, and gets {list(dims)}"
    for name in given if inputs else ():
        if name not in inputs:
            yield f"step {step!r} gets the tensor {name!r}, which is none of its inputs"
