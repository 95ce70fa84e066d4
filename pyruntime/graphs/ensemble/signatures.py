"""Whether an ensemble's steps fit the models that they call: names, types, shapes and batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pyruntime.config.errors import FieldPath, at, choices
from pyruntime.config.schema import ModelConfig
from pyruntime.config.tensors import model_dims, type_name
from pyruntime.graphs.ensemble.wiring import Step


class _Use(NamedTuple):
    """What one end of a wire says about the tensor on it."""

    tensor: str
    where: str
    datatype: str  # empty if it is left out, which `config.rules` reports
    dims: list[int]
    batches: bool
    field: FieldPath

    @property
    def shape(self) -> list[int]:
        return [-1, *self.dims] if self.batches else self.dims


def problems(config: ModelConfig, callees: Mapping[Step, ModelConfig]) -> Iterator[str]:
    for step, callee in callees.items():
        if not callee.input and not callee.output:
            continue  # it is schemaless
        if 0 < callee.max_batch_size < config.max_batch_size:
            yield step.problem(
                f"{step} has max_batch_size {callee.max_batch_size}, below the ensemble's "
                f"{config.max_batch_size}; raise the model's, or lower the ensemble's"
            )
        yield from _mapping_problems(step, callee)

    # As in Triton, each use is compared with the first. Sizes of -1 are checked per request.
    firsts: dict[str, _Use] = {}
    for use in _uses(config, callees):
        first = firsts.setdefault(use.tensor, use)
        if first.datatype and use.datatype not in ("", first.datatype):
            yield at(
                f"tensor {use.tensor!r} is {first.datatype} as {first.where}, "
                f"but {use.datatype} as {use.where}; the data types must be equal",
                *use.field,
            )
        elif not _agree(use.dims, first.dims) and not _agree(use.shape, first.shape):
            batch = " (the first -1 is the batch)" if use.batches or first.batches else ""
            yield at(
                f"tensor {use.tensor!r} has shape {first.shape} as {first.where}, "
                f"but {use.shape} as {use.where}{batch}; each size must be equal, or -1",
                *use.field,
            )


def _mapping_problems(step: Step, callee: ModelConfig) -> Iterator[str]:
    for role, mapping in (("input", step.inputs), ("output", step.outputs)):
        declared = {tensor.name for tensor in getattr(callee, role)}
        for name, tensor in mapping.items():
            if name not in declared:
                yield step.problem(
                    f"{step}: {role}_map pairs tensor {tensor!r} with {name!r}, "
                    f"but the model has no such {role}; {choices(name, declared)}",
                    f"{role}_map",
                    (name,),
                )
    for wanted in callee.input:
        if wanted.name not in step.inputs and not wanted.optional:
            yield step.problem(
                f"{step}: the model's input {wanted.name!r} is not mapped; add it to input_map"
            )


def _uses(config: ModelConfig, callees: Mapping[Step, ModelConfig]) -> Iterator[_Use]:
    for role in ("input", "output"):
        for index, spec in enumerate(getattr(config, role)):
            # Steps are on the inner side of the ensemble's reshape, and the outer side of theirs.
            dims = model_dims(spec)
            where = f"the ensemble's {role}"
            batches = config.max_batch_size > 0
            yield _Use(spec.name, where, type_name(spec), dims, batches, (role, index))
    for step, callee in callees.items():
        batches = callee.max_batch_size > 0
        for role, mapping in (("input", step.inputs), ("output", step.outputs)):
            for spec in getattr(callee, role):
                if spec.name in mapping:
                    where = f"{role} {spec.name!r} of {step}"
                    field = step.problem("", f"{role}_map", (spec.name,)).field
                    yield _Use(
                        mapping[spec.name], where, type_name(spec), list(spec.dims), batches, field
                    )


def _agree(one: Sequence[int], other: Sequence[int]) -> bool:
    return len(one) == len(other) and all(
        a == b or -1 in (a, b) for a, b in zip(one, other, strict=True)
    )
