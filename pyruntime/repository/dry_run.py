"""Finds the serving graphs that a change would take down, before it is made."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pyruntime.config.errors import ConfigError
from pyruntime.repository.load_groups import steps_first
from pyruntime.repository.loaded_version import Versions, configs_in
from pyruntime.repository.model_spec import ModelSpec

if TYPE_CHECKING:
    from collections.abc import Mapping

    from pyruntime.repository.graph_builder import GraphBuilder
    from pyruntime.repository.lifecycle import Change, ModelLifecycle


def misfits(
    lifecycle: ModelLifecycle, builder: GraphBuilder, changes: Mapping[str, Change]
) -> dict[str, str]:
    """Each such graph, and why. One that goes because its step is unloaded is not among them."""
    if not changes.keys() & lifecycle.served.keys():
        return {}
    earlier = lifecycle.graphs()
    graphs = {name: one for name, one in earlier.items() if name not in changes}
    graphs |= {name: one for name, one in changes.items() if isinstance(one, ModelSpec)}
    pins = {pin for one in graphs.values() for pin in one.pins}
    before = configs_in(lifecycle.served)
    models = {name: one for name, one in before.items() if name not in changes}
    loaded: dict[str, Versions] = {
        name: lifecycle.pinned(name, change, pins) | change
        for name, change in changes.items()
        if isinstance(change, dict)
    }
    models |= configs_in(loaded)
    gone = {name for name, change in changes.items() if change is None}
    touched = set(changes)
    found: dict[str, str] = {}

    def compile_graph(draft: ModelSpec) -> None:
        name = draft.name
        failed = (lifecycle.catalog.keys() | graphs.keys()) - models.keys() - gone
        config = builder.rehearse(draft, models, failed, graphs)
        if draft.definition and name in before:
            # It would build, but fail its requests. What was already wrong is no cause to refuse.
            old = earlier[name].definition if name in earlier else None
            known = set(old.misfits(before) if old else ())
            if new := [one for one in draft.definition.misfits(models) if one not in known]:
                raise ConfigError(f"{draft.files.label}: {'; '.join(dict.fromkeys(new))}")
        numbers = [*lifecycle.pinned(name, draft.versions, pins), *draft.versions]
        models[name] = dict.fromkeys(numbers, config)

    for name in steps_first(graphs, {name: one.steps for name, one in graphs.items()}):
        draft = graphs[name]
        if name not in touched and touched.isdisjoint(draft.steps):
            continue
        touched.add(name)
        is_edited = name in changes and lifecycle.differs(name, draft)
        if found.keys() & draft.steps or (not is_edited and gone.intersection(draft.steps)):
            gone.add(name)
            models.pop(name, None)
            continue
        try:
            compile_graph(draft)
        except ConfigError as error:
            models.pop(name, None)
            if name in before:
                found[name] = draft.explain(error)
    return found
