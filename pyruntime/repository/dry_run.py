"""Finds the serving graphs that a change would break, before the change is made."""

from __future__ import annotations

from collections.abc import Mapping

from pyruntime.config.errors import ConfigError
from pyruntime.graphs.definition import Scope
from pyruntime.graphs.steps import steps_first
from pyruntime.repository.catalog import serving_configs
from pyruntime.repository.core_models import labels_of
from pyruntime.repository.fused_steps import fused_groups
from pyruntime.repository.lifecycle import Change, ModelLifecycle
from pyruntime.repository.model_spec import ModelSpec, steps_of


def broken_graphs(lifecycle: ModelLifecycle, changes: Mapping[str, Change]) -> dict[str, str]:
    """Each such graph, and why. One that stops because its step is unloaded is not among them."""
    if not any(map(lifecycle.is_serving, changes)):
        return {}
    earlier = lifecycle.graphs()
    graphs = {name: one for name, one in earlier.items() if name not in changes}
    graphs |= {name: one for name, one in changes.items() if isinstance(one, ModelSpec)}
    pins = {pin for one in graphs.values() for pin in one.pins}
    before = serving_configs(lifecycle.catalog)
    models = {name: one for name, one in before.items() if name not in changes}
    for name, change in changes.items():
        if isinstance(change, dict):
            versions = lifecycle.pinned(name, change, pins) | change
            models[name] = {number: one.config for number, one in versions.items()}
    gone = {name for name, change in changes.items() if change is None}
    affected = set(changes)
    broken: dict[str, str] = {}

    def try_graph(spec: ModelSpec) -> None:
        name = spec.name
        failed = (lifecycle.catalog.keys() | graphs.keys()) - models.keys() - gone
        spec.refuse_cycle(steps_of(graphs))
        config, graph = spec.compile(Scope(models, lifecycle.definitions(graphs.values())), failed)
        labels_of(config, spec.files.folder)
        fused_groups(spec, graph, models, lifecycle.options)
        if spec.definition and name in before:
            # These would let it build, but fail its requests. Only new ones are a reason to refuse.
            old = earlier[name].definition if name in earlier else None
            known = set(old.tensor_mismatches(before) if old else ())
            now = spec.definition.tensor_mismatches(models)
            if new := [one for one in now if one not in known]:
                raise ConfigError(f"{spec.files.label}: {'; '.join(dict.fromkeys(new))}")
        numbers = [*lifecycle.pinned(name, spec.versions, pins), *spec.versions]
        models[name] = dict.fromkeys(numbers, config)

    for name in steps_first(graphs, steps_of(graphs)):
        spec = graphs[name]
        if name not in affected and affected.isdisjoint(spec.steps):
            continue
        affected.add(name)
        is_edited = name in changes and lifecycle.differs(name, spec)
        if broken.keys() & spec.steps or (not is_edited and gone.intersection(spec.steps)):
            gone.add(name)
            models.pop(name, None)
            continue
        try:
            try_graph(spec)
        except ConfigError as error:
            models.pop(name, None)
            if name in before:
                broken[name] = spec.explain(error)
    return broken
