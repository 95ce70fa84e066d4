"""Compiles a Triton ensemble to the graph IR, once its steps are found to fit the models that they
call: in names, types, shapes and batch sizes, and in how they join the streams of decoupled steps.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pyruntime.config.errors import FieldPath, at, choices, refuse
from pyruntime.config.schema import ModelConfig
from pyruntime.config.tensors import model_dims, type_name
from pyruntime.graphs import ir
from pyruntime.graphs.ensemble.wiring import Step, Wiring
from pyruntime.graphs.steps import Models, StepsOf, config_of, find_cycle


def step_models(config: ModelConfig) -> list[str]:
    """The models that must load before this one, each named once."""
    return list(dict.fromkeys(step.model_name for step in config.ensemble_scheduling.step))


def compile_ensemble(config: ModelConfig, folder: Path, models: Models) -> ir.Graph:
    """The graph of a finished configuration. Every edge goes to a later node.

    The configuration becomes decoupled if a step is.
    """
    wiring = Wiring(config)
    refuse(folder, _problems(config, wiring, models))
    callees = {step: config_of(models, step.model, step.version) for step in wiring.steps}
    is_decoupled = any(callee.model_transaction_policy.decoupled for callee in callees.values())
    config.model_transaction_policy.decoupled = is_decoupled
    return _build_graph(config, wiring, callees)


def _build_graph(
    config: ModelConfig, wiring: Wiring, callees: Mapping[Step, ModelConfig]
) -> ir.Graph:
    nodes: list[ir.Node] = [ir.InputNode()]
    # For each of the ensemble's tensors, the node that yields it and its name there.
    origins = {tensor.name: (0, tensor.name) for tensor in config.input}
    carried: dict[tuple[int, int], list[tuple[str, str]]] = defaultdict(list)

    def add(node: ir.Node, reads: Iterable[tuple[str, str]]) -> int:
        for name_at_target, tensor in reads:
            source, name_at_source = origins[tensor]
            carried[source, len(nodes)].append((name_at_source, name_at_target))
        nodes.append(node)
        return len(nodes) - 1

    for step in wiring.run_order():
        callee = callees[step]
        inputs = [tensor.name for tensor in callee.input if tensor.name in step.inputs]
        outputs = tuple(tensor.name for tensor in callee.output if tensor.name in step.outputs)
        if not callee.input and not callee.output:  # it is schemaless
            inputs, outputs = sorted(step.inputs), tuple(sorted(step.outputs))
        label = wiring.label(step)
        call = ir.CallNode(label=label, model=step.model, version=step.version, outputs=outputs)
        index = add(call, ((name, step.inputs[name]) for name in inputs))
        origins.update({step.outputs[name]: (index, name) for name in outputs})
    add(ir.OutputNode(), ((tensor.name, tensor.name) for tensor in config.output))

    edges = (ir.Edge(*ends, tuple(tensors)) for ends, tensors in carried.items())
    max_inflight = config.ensemble_scheduling.max_inflight_requests
    return ir.Graph("ensemble", tuple(nodes), tuple(edges), max_inflight)


def cycle_problems(config: ModelConfig, steps_of: StepsOf) -> Iterator[str]:
    """Whether the ensemble is a step of itself, however deep."""
    if cycle := find_cycle(config.name, step_models(config), steps_of):
        step = next(one for one in Wiring(config).steps if one.model == cycle[1])
        text = f"ensembles call each other in a cycle: {' -> '.join(map(repr, cycle))}"
        yield step.problem(text, "model_name")


def failed_steps(config: ModelConfig, failed: Collection[str]) -> Iterator[str]:
    for name, step in {step.model: step for step in Wiring(config).steps}.items():
        if name in failed:
            yield step.problem(f"the model of step {name!r} failed to load", "model_name")


def _problems(config: ModelConfig, wiring: Wiring, models: Models) -> Iterator[str]:
    others = {name for name in models if models[name]} - {config.name}
    callees = {}
    for step in wiring.steps:
        if not step.model:
            continue
        if problem := _missing_model(step, models, others):
            yield problem
        else:
            callees[step] = config_of(models, step.model, step.version)
    miswired = list(wiring.problems())
    yield from miswired
    yield from _signature_problems(config, callees)
    if not miswired and len(callees) == len(wiring.steps):
        yield from _stream_problems(config, wiring.run_order(), callees)


def _missing_model(step: Step, models: Models, others: Collection[str]) -> str | None:
    if not (versions := models.get(step.model)):
        hint = choices(step.model, others) if others else "add it to the repository"
        return step.problem(f"{step}: there is no such model; {hint}", "model_name")
    if step.version != ir.LATEST and step.version not in versions:
        unset = " (the default, when model_version is left out)" if step.version == 0 else ""
        return step.problem(
            f"{step}: version {step.version}{unset} is not loaded; "
            f"set model_version to one of {sorted(versions)}, or to -1 for the latest",
            "model_version",
        )
    return None


class _Use(NamedTuple):
    """What one end of a wire says about the tensor on it."""

    tensor: str
    where: str
    datatype: str  # empty if it is left out, which `config.rules` reports
    dims: Sequence[int]
    batches: bool
    field: FieldPath

    @property
    def shape(self) -> list[int]:
        return [-1, *self.dims] if self.batches else list(self.dims)


def _signature_problems(config: ModelConfig, callees: Mapping[Step, ModelConfig]) -> Iterator[str]:
    """A step that is a graph is checked against that graph's metadata, like any other model."""
    for step, callee in callees.items():
        if not callee.input and not callee.output:
            continue  # it is schemaless, or a graph that lists no tensors, so it takes any names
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
                if (tensor := mapping.get(spec.name)) is not None:
                    where = f"{role} {spec.name!r} of {step}"
                    field = step.problem("", f"{role}_map", (spec.name,)).field
                    yield _Use(tensor, where, type_name(spec), spec.dims, batches, field)


def _agree(one: Sequence[int], other: Sequence[int]) -> bool:
    sizes = zip(one, other, strict=False)
    return len(one) == len(other) and all(a == b or -1 in (a, b) for a, b in sizes)


def _stream_problems(
    config: ModelConfig, run_order: Iterable[Step], callees: Mapping[Step, ModelConfig]
) -> Iterator[str]:
    """A decoupled step gives any number of responses, and the steps after it run once for each. So
    all that a step reads must be from one stream: the request, or one decoupled step's responses.
    """
    # For each tensor, when it comes. Tensors of one stream have the same text.
    streams = {tensor.name: "once for the request" for tensor in config.input}

    def clash(tensors: Iterable[str]) -> str | None:
        examples = {streams[tensor]: tensor for tensor in tensors}
        found = " and ".join(f"{tensor!r} comes {stream}" for stream, tensor in examples.items())
        return f"{found}; pass both through one decoupled step" if len(examples) > 1 else None

    for step in run_order:
        if found := clash(step.inputs.values()):
            yield step.problem(f"{step} joins different streams: {found}", "input_map")
        stream = streams[next(iter(step.inputs.values()))]
        if callees[step].model_transaction_policy.decoupled:
            stream = f"with each response of {step}"
        streams.update(dict.fromkeys(step.outputs.values(), stream))
    if found := clash(tensor.name for tensor in config.output):
        yield at(f"the outputs are from different streams: {found}", "output")
