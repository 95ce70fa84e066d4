"""Checks which of an ensemble's steps may be fused into one model, and rewrites its graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from pyruntime.config import execution_timeout
from pyruntime.config.errors import ConfigError, choices
from pyruntime.config.schema import ModelConfig, parameters_of
from pyruntime.graphs import ir
from pyruntime.graphs.steps import Models

_BACKENDS = ("python", "onnxruntime")

# The position in its group of the step that makes a tensor, its name there, and its reader's name.
Wire = tuple[int, str, str]


@dataclass(frozen=True)
class FusedGroup:
    """Consecutive steps that run as one model.

    Only the first reads from outside the group, and only the last is read from outside. So a
    request that needs one of them needs them all.
    """

    calls: tuple[ir.CallNode, ...]  # each names its version
    wires: tuple[tuple[Wire, ...], ...]  # into each step
    indices: tuple[int, ...] = field(compare=False)  # of their nodes in the graph

    @property
    def label(self) -> str:
        return "+".join(call.label for call in self.calls)


def chosen_groups(
    config: ModelConfig, graph: ir.Graph, models: Models, chosen: Sequence[Sequence[str]]
) -> list[FusedGroup]:
    """Each of `chosen` lists steps by label, or is empty for all. Raises ConfigError."""
    calls = {
        index: replace(node, version=max(models[node.model])) if node.version == ir.LATEST else node
        for index, node in enumerate(graph.nodes)
        if isinstance(node, ir.CallNode)
    }
    configs = {index: models[call.model][call.version] for index, call in calls.items()}
    configs[len(graph.nodes) - 1] = config
    indices_by_label = {call.label: index for index, call in calls.items()}
    groups: list[FusedGroup] = []
    taken: set[str] = set()
    for labels in (one or list(indices_by_label) for one in chosen):
        problems = list(_naming_problems(labels, list(indices_by_label), taken))
        if not problems:
            indices = sorted(indices_by_label[label] for label in labels)
            problems += _wiring_problems(graph, indices, configs)
            for index in indices:
                if why := _obstacle(configs[index]):
                    problems.append(f"step {calls[index].label!r} cannot be fused: {why}")
        if problems:
            raise ConfigError("\n".join(f"--fuse-steps={config.name}: {one}" for one in problems))
        wires = tuple(_wires_into(index, indices, graph) for index in indices)
        groups.append(FusedGroup(tuple(calls[index] for index in indices), wires, tuple(indices)))
    return groups


def with_fused(graph: ir.Graph, models: dict[FusedGroup, str]) -> ir.Graph:
    """The graph with a call to the named model instead of each group."""
    nodes = dict(enumerate(graph.nodes))
    merged_into = {index: index for index in nodes}
    for group, model in models.items():
        first, *others = group.indices
        nodes[first] = ir.CallNode(group.label, model, outputs=group.calls[-1].outputs)
        for index in others:
            del nodes[index]
            merged_into[index] = first
    renumbered = {index: number for number, index in enumerate(nodes)}
    edges = (
        replace(edge, source=renumbered[merged_into[edge.source]], target=renumbered[edge.target])
        for edge in graph.edges
        if edge.target in nodes
    )
    return replace(graph, nodes=tuple(nodes.values()), edges=tuple(edges))


def _wires_into(index: int, indices: list[int], graph: ir.Graph) -> tuple[Wire, ...]:
    return tuple(
        (indices.index(edge.source), output, name)
        for edge in graph.edges
        if edge.target == index and edge.source in indices
        for output, name in edge.tensors
    )


def _naming_problems(labels: Sequence[str], known: list[str], taken: set[str]) -> Iterator[str]:
    if len(labels) < 2:
        yield f"step {labels[0]!r} is alone, and it takes two to fuse"
    for label in labels:
        if label not in known:
            yield f"there is no step {label!r}; {choices(label, known)}"
        elif label in taken:
            yield f"step {label!r} is named twice"
        taken.add(label)


def _wiring_problems(
    graph: ir.Graph, indices: list[int], configs: dict[int, ModelConfig]
) -> Iterator[str]:
    def name(index: int) -> str:
        label = graph.nodes[index].label
        return f"step {label!r}" if label else f"the ensemble's {'output' if index else 'input'}"

    first, last = indices[0], indices[-1]
    for edge in graph.edges:
        source, target = edge.source, edge.target
        if target in indices[1:] and source not in indices:
            yield (
                f"the steps are not consecutive: {name(target)} reads from {name(source)}, "
                f"but only the first, {name(first)}, may read from outside them"
            )
        elif source in indices[:-1] and target not in indices:
            yield (
                f"the steps are not consecutive: {name(target)} reads from {name(source)}, "
                f"but only the last, {name(last)}, may be read from outside them"
            )
        elif source in indices:
            # Unfused, a batch dimension is added or dropped here, by the rows of each request.
            gives, takes = configs[source].max_batch_size > 0, configs[target].max_batch_size > 0
            if gives != takes and (gives or target in indices):
                has, lacks = (source, target) if gives else (target, source)
                yield (
                    f"{name(has)} has a batch dimension and {name(lacks)} has none; "
                    "give both a max_batch_size, or neither"
                )


def _obstacle(config: ModelConfig) -> str | None:
    given = parameters_of(config)
    on_gpu = any(group.kind != group.KIND_CPU for group in config.instance_group)
    obstacles = {
        "it is a graph": not config.backend,
        f"its backend is {config.backend!r}, not one of {', '.join(_BACKENDS)}": (
            config.backend not in _BACKENDS
        ),
        "it has sequence_batching": config.HasField("sequence_batching"),
        "it is decoupled": config.model_transaction_policy.decoupled,
        "it enables response_cache": config.response_cache.enable,
        "it has an instance that is not KIND_CPU": on_gpu,
        "it takes inputs on a GPU": given.get("FORCE_CPU_ONLY_INPUT_TENSORS") == "no",
        "it has its own EXECUTION_ENV_PATH": bool(given.get("EXECUTION_ENV_PATH")),
        f"it has {execution_timeout.PARAMETER}": bool(execution_timeout.seconds_in(config)),
    }
    return next((why for why, holds in obstacles.items() if holds), None)
