"""Compiles a Triton ensemble to the graph form."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from pyruntime.config.errors import choices, refuse
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ensemble_fit, form
from pyruntime.graphs.ensemble_wiring import Step, Wiring

Models = Mapping[str, Mapping[int, ModelConfig]]  # by name, then by loaded version


def step_models(config: ModelConfig) -> list[str]:
    """The models that must load before this one, each named once."""
    return list(dict.fromkeys(step.model_name for step in config.ensemble_scheduling.step))


def compile_ensemble(config: ModelConfig, folder: Path, models: Models) -> form.Graph:
    """The graph of a finished configuration. Every edge goes to a later node."""
    wiring = Wiring(config)
    refuse(folder, itertools.chain(_missing_models(wiring.steps, models), wiring.problems()))
    callees = {step: _callee(step, models) for step in wiring.steps}
    refuse(folder, ensemble_fit.problems(config, callees))
    return _build_graph(config, wiring.run_order(), callees)


def _missing_models(steps: Iterable[Step], models: Models) -> Iterator[str]:
    for step in steps:
        if not (versions := models.get(step.model)):
            others = [name for name in models if models[name]]
            hint = choices(step.model, others) if others else "add it to the repository"
            yield f"{step}: there is no such model; {hint}"
        elif step.version != form.LATEST and step.version not in versions:
            unset = " (the default, when model_version is left out)" if step.version == 0 else ""
            yield (
                f"{step}: version {step.version}{unset} is not loaded; "
                f"set model_version to one of {sorted(versions)}, or to -1 for the latest"
            )


def _callee(step: Step, models: Models) -> ModelConfig:
    versions = models[step.model]
    return versions[max(versions) if step.version == form.LATEST else step.version]


def _build_graph(
    config: ModelConfig, steps: list[Step], callees: Mapping[Step, ModelConfig]
) -> form.Graph:
    nodes: list[form.Node] = [form.Input()]
    # For each of the ensemble's tensors, the node that yields it and its name there.
    origins = {tensor.name: (0, tensor.name) for tensor in config.input}
    carried: dict[tuple[int, int], list[tuple[str, str]]] = defaultdict(list)

    def add(node: form.Node, reads: Iterable[tuple[str, str]]) -> int:
        for name_at_target, tensor in reads:
            source, name_at_source = origins[tensor]
            carried[source, len(nodes)].append((name_at_source, name_at_target))
        nodes.append(node)
        return len(nodes) - 1

    uses = Counter(step.model for step in steps)
    for step in steps:
        callee = callees[step]
        inputs = [tensor.name for tensor in callee.input if tensor.name in step.inputs]
        outputs = tuple(tensor.name for tensor in callee.output if tensor.name in step.outputs)
        label = step.model if uses[step.model] == 1 else f"{step.model}#{step.number}"
        call = form.Call(label, step.model, step.version, outputs)
        index = add(call, ((name, step.inputs[name]) for name in inputs))
        origins.update({step.outputs[name]: (index, name) for name in outputs})
    add(form.Output(), ((tensor.name, tensor.name) for tensor in config.output))

    edges = (form.Edge(*ends, tuple(tensors)) for ends, tensors in carried.items())
    return form.Graph("ensemble", tuple(nodes), tuple(edges))
