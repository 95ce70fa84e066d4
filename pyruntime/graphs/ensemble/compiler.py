"""Compiles a Triton ensemble to the graph IR."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from pyruntime.config.errors import choices, refuse
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir
from pyruntime.graphs.ensemble import signatures, streams
from pyruntime.graphs.ensemble.wiring import Step, Wiring
from pyruntime.graphs.steps import Models, StepsOf, config_of, find_cycle


def step_models(config: ModelConfig) -> list[str]:
    """The models that must load before this one, each named once."""
    return list(dict.fromkeys(step.model_name for step in config.ensemble_scheduling.step))


def compile_ensemble(config: ModelConfig, folder: Path, models: Models) -> ir.Graph:
    """The graph of a finished configuration. Every edge goes to a later node.

    The configuration becomes decoupled if a step is.
    """
    refuse(folder, problems(config, models))
    wiring = Wiring(config)
    callees = {step: config_of(models, step.model, step.version) for step in wiring.steps}
    config.model_transaction_policy.decoupled = streams.is_decoupled(callees.values())
    return _build_graph(config, wiring, callees)


def problems(config: ModelConfig, models: Models) -> Iterator[str]:
    """All that is wrong with an ensemble whose steps call these models."""
    wiring = Wiring(config)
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
    yield from signatures.problems(config, callees)
    if not miswired and len(callees) == len(wiring.steps):
        yield from streams.problems(config, wiring.run_order(), callees)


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
