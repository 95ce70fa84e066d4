"""Which of an ensemble's steps may run as one model, and the graph in which they do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from pyruntime.config import execution_timeout
from pyruntime.config.errors import ConfigError, choices
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir
from pyruntime.graphs.steps import Models

_BACKENDS = ("python", "onnxruntime")

# The step of the run that makes a tensor, and the tensor's names there and at the step that reads.
Wire = tuple[int, str, str]


@dataclass(frozen=True)
class Run:
    """Only its first step reads from outside it, and only its last is read from outside.

    So a request that needs one of its steps needs them all.
    """

    calls: tuple[ir.CallNode, ...]  # each names its version
    wires: tuple[tuple[Wire, ...], ...]  # into each step
    places: tuple[int, ...] = field(compare=False)  # in the graph

    @property
    def label(self) -> str:
        return "+".join(call.label for call in self.calls)


def chosen_runs(
    config: ModelConfig, graph: ir.Graph, models: Models, chosen: Sequence[Sequence[str]]
) -> list[Run]:
    """Each of `chosen` lists steps by label, or is empty for all. Raises ConfigError."""
    calls = {
        place: replace(node, version=max(models[node.model])) if node.version == ir.LATEST else node
        for place, node in enumerate(graph.nodes)
        if isinstance(node, ir.CallNode)
    }
    configs = {place: models[call.model][call.version] for place, call in calls.items()}
    configs[len(graph.nodes) - 1] = config
    places_by_label = {call.label: place for place, call in calls.items()}
    runs: list[Run] = []
    taken: set[str] = set()
    for labels in (one or list(places_by_label) for one in chosen):
        problems = list(_naming_problems(labels, list(places_by_label), taken))
        if not problems:
            places = sorted(places_by_label[label] for label in labels)
            problems += _wiring_problems(graph, places, configs)
            for place in places:
                if why := _obstacle(configs[place]):
                    problems.append(f"step {calls[place].label!r} cannot be fused: {why}")
        if problems:
            raise ConfigError("\n".join(f"--fuse-steps={config.name}: {one}" for one in problems))
        wires = tuple(_wires_into(place, places, graph) for place in places)
        runs.append(Run(tuple(calls[place] for place in places), wires, tuple(places)))
    return runs


def with_fused(graph: ir.Graph, models: dict[Run, str]) -> ir.Graph:
    """The graph with a call to the named model in place of each run."""
    nodes = dict(enumerate(graph.nodes))
    stands_for = {place: place for place in nodes}
    for run, model in models.items():
        first, *others = run.places
        nodes[first] = ir.CallNode(run.label, model, outputs=run.calls[-1].outputs)
        for place in others:
            del nodes[place]
            stands_for[place] = first
    renumbered = {place: number for number, place in enumerate(nodes)}
    edges = (
        replace(edge, source=renumbered[stands_for[edge.source]], target=renumbered[edge.target])
        for edge in graph.edges
        if edge.target in nodes
    )
    return replace(graph, nodes=tuple(nodes.values()), edges=tuple(edges))


def _wires_into(place: int, places: list[int], graph: ir.Graph) -> tuple[Wire, ...]:
    return tuple(
        (places.index(edge.source), output, name)
        for edge in graph.edges
        if edge.target == place and edge.source in places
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
    graph: ir.Graph, places: list[int], configs: dict[int, ModelConfig]
) -> Iterator[str]:
    def name(place: int) -> str:
        label = graph.nodes[place].label
        return f"step {label!r}" if label else f"the ensemble's {'output' if place else 'input'}"

    first, last = places[0], places[-1]
    for edge in graph.edges:
        source, target = edge.source, edge.target
        if target in places[1:] and source not in places:
            yield (
                f"the steps are not consecutive: {name(target)} reads from {name(source)}, "
                f"but only the first, {name(first)}, may read from outside them"
            )
        elif source in places[:-1] and target not in places:
            yield (
                f"the steps are not consecutive: {name(target)} reads from {name(source)}, "
                f"but only the last, {name(last)}, may be read from outside them"
            )
        elif source in places:
            # The router adds or drops a batch dimension there, by the rows of each step's request.
            gives, takes = configs[source].max_batch_size > 0, configs[target].max_batch_size > 0
            if gives != takes and (gives or target in places):
                has, lacks = (source, target) if gives else (target, source)
                yield (
                    f"{name(has)} has a batch dimension and {name(lacks)} has none; "
                    "give both a max_batch_size, or neither"
                )


def _obstacle(config: ModelConfig) -> str | None:
    given = {name: one.string_value for name, one in config.parameters.items()}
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
