"""Looks up a graph's steps among the loaded models, and compares the tensors that they declare."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from pyruntime.config.schema import Message, ModelConfig
from pyruntime.config.tensors import client_shape, type_name
from pyruntime.graphs.ir import LATEST

T = TypeVar("T")
Models = Mapping[str, Mapping[int, ModelConfig]]  # by name, then by loaded version
StepsOf = Mapping[str, Iterable[str]]  # by the name of each graph


def config_of(models: Models, name: str, version: int = LATEST) -> ModelConfig:
    """An empty configuration if the model is not loaded."""
    versions = models.get(name, {})
    return versions.get(max(versions, default=0) if version == LATEST else version) or ModelConfig()


class DeclaredTensor(NamedTuple):
    name: str
    data_type: int
    dims: tuple[int, ...]  # with the batch's


Tensors = tuple[DeclaredTensor, ...]  # empty if they are not known


class Signature(NamedTuple):
    """The inputs and outputs of a model or a graph, as its clients see them."""

    inputs: Tensors
    outputs: Tensors

    @staticmethod
    def of(models: Models, name: str) -> Signature:
        config = config_of(models, name)
        return Signature(_declared(config.input, config), _declared(config.output, config))

    def as_config(self, name: str, platform: str) -> ModelConfig:
        """The configuration of a schemaless graph, which only tells clients about its tensors."""
        inputs, outputs = ([tensor._asdict() for tensor in side] for side in self)
        return ModelConfig(name=name, platform=platform, input=inputs, output=outputs)


def _declared(tensors: Iterable[Message], config: ModelConfig) -> Tensors:
    return tuple(DeclaredTensor(t.name, t.data_type, (*client_shape(t, config),)) for t in tensors)


def reachable(start: T, successors: Mapping[T, Iterable[T]]) -> dict[T, T]:
    """`start` and all that it leads to, nearest first, each with its predecessor on the way."""
    before, queue = {start: start}, [start]
    for one in queue:
        for other in successors.get(one, ()):
            if other not in before:
                before[other] = one
                queue.append(other)
    return before


def path_to(end: T, before: Mapping[T, T]) -> list[T]:
    """The shortest path from the start of a search by `reachable`."""
    path = [end]
    while before[path[-1]] != path[-1]:
        path.append(before[path[-1]])
    return path[::-1]


def steps_first(names: Iterable[str], steps: StepsOf) -> list[str]:
    return sorted(names, key=lambda name: len(reachable(name, steps)))


def find_cycle(name: str, steps: Iterable[str], steps_of: StepsOf) -> list[str] | None:
    """The shortest path, if any, by which a graph with these steps calls itself."""
    steps_of = {**steps_of, name: steps}
    before = reachable(name, steps_of)
    callers = (one for one in before if name in steps_of.get(one, ()))
    return next(([*path_to(one, before), name] for one in callers), None)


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
