"""Switches models to their new versions at a load, reload or unload, and retires the old ones.

`commit` never yields to the loop, so no request sees half of a change. A graph is bound to the
versions that its steps had when it was built. When a step changes, or a graph that it feeds does,
it is built again, and executions under way finish on the old steps. `version_state` has the states
that a version passes through.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass
from functools import partial

from pyruntime._core import Code
from pyruntime.config.errors import ConfigError, as_utf8
from pyruntime.graphs.definition import Definition, Feeders, Scope
from pyruntime.graphs.steps import reachable, steps_first
from pyruntime.options.fields import RepositoryOptions
from pyruntime.repository import core_models
from pyruntime.repository.catalog import Catalog, Entry, State, serving_configs
from pyruntime.repository.fused_steps import FusedSteps
from pyruntime.repository.loaded_version import LoadedVersion, Versions
from pyruntime.repository.model_spec import ModelSpec, steps_of
from pyruntime.repository.version_state import Event, VersionState
from pyruntime.supervisor.runtime import Runtime

log = logging.getLogger("pyruntime")

# Versions whose workers are up, a graph to build, or None to unload.
Change = Versions | ModelSpec | None


@dataclass
class _GraphInputs:
    """What a graph was last built from. It is stale once any of this changes."""

    spec: ModelSpec
    steps: list[list[LoadedVersion]]
    listeners: list[ModelSpec]  # the graphs that it feeds, so it is rebuilt in their commit


class ModelLifecycle:
    def __init__(self, runtime: Runtime, options: RepositoryOptions) -> None:
        self.runtime = runtime
        self.options = options
        self.entries: dict[str, Entry] = {}  # every model that a load was ever begun for
        self.catalog: Catalog = {}  # those of them that have not been unloaded
        self.manifest_definitions: Mapping[str, Definition] = {}  # as they were last read
        self.fused_steps = FusedSteps(runtime, options)
        self.feeders = Feeders(partial(core_models.graph_scheduler, runtime.engine))
        self.before_serving: list[Callable[[LoadedVersion], None]] = []  # may repeat a version
        self.after_commit: list[Callable[[], None]] = []
        self._graphs: dict[str, _GraphInputs] = {}
        self._pending: dict[str, ModelSpec] = {}  # the graphs that this commit has yet to build
        self._engine = runtime.engine

    def serving(self, name: str) -> Versions:
        return self.catalog[name].versions if name in self.catalog else {}

    def is_serving(self, name: str) -> bool:
        return bool(self.serving(name))

    def spec_of(self, name: str) -> ModelSpec | None:
        if name in self._graphs:
            return self._graphs[name].spec
        return next((one.spec for one in reversed(self.serving(name).values())), None)

    def graphs(self) -> dict[str, ModelSpec]:
        """Those of any dialect that are meant to serve, whether or not their steps let them."""
        return {name: one.spec for name, one in self._graphs.items()}

    def definitions(self, graphs: Iterable[ModelSpec]) -> dict[str, Definition]:
        """Those that the manifests list, except where `graphs` have their own."""
        serving = {one.name: one.definition for one in graphs if one.definition}
        return {**self.manifest_definitions, **serving}

    def loaded(self) -> list[LoadedVersion]:
        """The versions that are serving or draining."""
        entries = self.entries.values()
        return [one for entry in entries for one in (*entry.versions.values(), *entry.draining)]

    def groups(self, names: Set[str], specs: Mapping[str, ModelSpec]) -> list[set[str]]:
        """Which of `names` must switch together, for the serving graphs now or as in `specs`."""
        steps = steps_of(self.graphs())
        for name, spec in specs.items():
            if spec.is_graph:
                steps[name] = [*steps.get(name, ()), *spec.steps]
        groups: list[set[str]] = []  # no graph may need two of them
        for graph in filter(self.is_serving, steps):
            if members := reachable(graph, steps).keys() & names:
                joined = members.union(*(one for one in groups if one & members))
                groups = [*(one for one in groups if not one & members), joined]
        return groups

    def pinned(self, name: str, selected: Collection[int], pins: Set[tuple[str, int]]) -> Versions:
        """The versions that must serve beside the `selected` ones. None may be the latest."""
        return {
            number: one
            for number, one in self.serving(name).items()
            if (name, number) in pins and number not in selected and number < max(selected)
        }

    def differs(self, name: str, change: Change) -> bool:
        """Whether committing it would change anything."""
        if isinstance(change, ModelSpec):
            return name not in self._graphs or not change.is_like(self._graphs[name].spec)
        return (change or {}) != self._selected(name)

    def begin(self, name: str) -> None:
        """Marks a model as loading, unless it is serving."""
        if not self.is_serving(name):
            self._catalog_entry(name).latest_load.handle(Event.LOAD)
            self._engine.explain_absence(name, Code.UNAVAILABLE, "is still loading")

    def fail(self, name: str, reason: str, numbers: Iterable[int] = ()) -> None:
        """Records a failed load. Whatever serves under this name goes on serving."""
        entry, reason = self._catalog_entry(name), as_utf8(reason)
        if not entry.versions:
            self._engine.explain_absence(name, Code.NOT_FOUND, f"failed to load: {reason}")
        elif reason != entry.refused_reload:  # a poll tries again and again
            log.error("failed to reload %r, which goes on as it was: %s", name, reason)
        entry.fail(reason, numbers)

    def commit(self, changes: Mapping[str, Change]) -> dict[str, str]:
        """Makes the changes, each graph's after its steps'. Returns the failures."""
        failures = {}
        self._pending = {name: one for name, one in changes.items() if isinstance(one, ModelSpec)}
        for name, change in changes.items():
            if not isinstance(change, ModelSpec):
                self._graphs.pop(name, None)
                pinned = self.pinned(name, change, self._pins()) if change else {}
                self._switch(name, pinned | (change or {}), selected=change or ())
        for name in steps_first(self._pending, steps_of(self.graphs() | self._pending)):
            self._rebuild_stale()
            if failure := self._add_graph(self._pending.pop(name)):
                failures[name] = failure
        self._rebuild_stale()
        while self._release_unpinned():
            self._rebuild_stale()
        for name in filter(self.is_serving, changes.keys() - failures.keys()):
            self.catalog[name].latest_load.handle(Event.CLEAR)
            if kept := self.catalog[name].numbers_in(VersionState.PINNED):
                log.warning(
                    "%r keeps version %s as it was loaded, because an ensemble pins it; add it to "
                    "version_policy, or the server will not load it at its next start",
                    name,
                    ", ".join(map(str, kept)),
                )
        for one in self.fused_steps.take_unbound(self.is_serving):
            self.retire(one)
        for callback in self.after_commit:
            callback()
        self._engine.run_pass()  # an unload abandons sequences, so older versions may have drained
        return failures

    def rebuild(self, name: str) -> None:
        """Builds a serving graph again, and stops serving it if that fails."""
        if name in self._graphs and self.is_serving(name):
            self._rebuild(self._graphs[name].spec, has_same_steps=False)
        self.commit({})

    def log_unloading(self, names: Iterable[str]) -> None:
        for name in filter(self.is_serving, names):
            log.info("unloading %r", name)

    def retire(self, version: LoadedVersion) -> None:
        """Stops a version that is not serving, once it has drained."""
        if not version.is_retired:
            version.is_retired = True
            entry = self.entries[version.spec.name]
            entry.draining[version] = asyncio.create_task(version.drain_and_stop(self.runtime))
            entry.draining[version].add_done_callback(lambda _: entry.on_stop(version))

    def _catalog_entry(self, name: str) -> Entry:
        """The model's entry, which is added to the catalog if need be."""
        if name not in self.catalog:
            self.catalog[name] = self.entries.setdefault(name, Entry(name))
        return self.catalog[name]

    def _switch(self, name: str, versions: Versions, selected: Collection[int] = ()) -> None:
        """From now on, these versions answer to the name. The others drain and stop."""
        if not versions and name not in self.catalog:
            return
        entry = self._catalog_entry(name)
        for number, one in versions.items():
            if (replaced := entry.versions.get(number, one)) is not one:
                one.inherit_counters(replaced)
            for callback in self.before_serving:
                callback(one)
        self._engine.publish(name, [one.model for one in versions.values()])
        for old in entry.switch(dict(sorted(versions.items())), selected):
            self.retire(old)
        if not versions:
            del self.catalog[name]
            why = "has no available versions: it was unloaded"
            self._engine.explain_absence(name, Code.NOT_FOUND, why)

    def _selected(self, name: str) -> Versions:
        """The serving versions that are not just pinned."""
        entry = self.catalog.get(name)
        return {n: entry.versions[n] for n in entry.numbers_in(VersionState.READY)} if entry else {}

    def _pins(self) -> set[tuple[str, int]]:
        specs = (*self.graphs().values(), *self._pending.values())
        return {pin for spec in specs for pin in spec.pins}

    def _release_unpinned(self) -> bool:
        """Withdraws the pinned versions that no graph pins any more. Returns whether any were."""
        pins, has_released = self._pins(), False
        for name, entry in list(self.catalog.items()):
            if gone := [n for n in entry.numbers_in(VersionState.PINNED) if (name, n) not in pins]:
                rest = {number: one for number, one in entry.versions.items() if number not in gone}
                self._switch(name, rest, self._selected(name))
                has_released = True
        return has_released

    def _add_graph(self, spec: ModelSpec) -> str | None:
        """Serves a graph from a new spec, or returns why it cannot."""
        name = spec.name
        old, new = self._graphs.get(name), self._current_inputs(spec)
        if old and self.is_serving(name) and old.steps == new.steps and spec.is_like(old.spec):
            return None
        try:
            self._build_and_switch(spec)
        except ConfigError as error:
            self.fail(name, failure := spec.explain(error), spec.versions)
            if not self.is_serving(name):
                self._graphs[name] = new
            return failure
        self._graphs[name] = new
        if spec.definition:
            log.info("loaded the graph %r from %s", name, spec.files.label)
        return None

    def _rebuild_stale(self) -> None:
        while stale := self._next_stale():
            for name in stale:
                old = self._graphs[name]
                new = self._graphs[name] = self._current_inputs(old.spec)
                self._rebuild(new.spec, has_same_steps=new.steps == old.steps)

    def _next_stale(self) -> list[str]:
        """A graph waits for its nested graphs, or it might meet some new steps and some old."""
        stale = [
            name
            for name, one in self._graphs.items()
            if name not in self._pending and one != self._current_inputs(one.spec)
        ]
        due = {*stale, *self._pending}
        steps = steps_of(self._serving_graphs())
        return [name for name in stale if reachable(name, steps).keys() & due == {name}]

    def _rebuild(self, spec: ModelSpec, has_same_steps: bool) -> None:
        name, kind = spec.name, "ensemble" if spec.is_ensemble else "graph"
        catalog = self.catalog  # a step that has failed is reported by the build
        if gone := [s for s in spec.steps if s not in catalog or catalog[s].state is State.LOADING]:
            if self.is_serving(name):
                log.info("%s %r is unloaded until its step %r returns", kind, name, gone[0])
            self._switch(name, {})
            why = f"has no available versions: its step '{gone[0]}' is not loaded"
            self._engine.explain_absence(name, Code.NOT_FOUND, why)
            return
        try:
            self._build_and_switch(spec)
        except ConfigError as error:
            reason = spec.explain(error)
            if self.is_serving(name) and not has_same_steps:
                log.error("%s %r no longer fits its steps: %s", kind, name, reason)
                self._switch(name, {})
            self.fail(name, reason, spec.versions)

    def _serving_graphs(self) -> dict[str, ModelSpec]:
        return {name: one.spec for name, one in self._graphs.items() if self.is_serving(name)}

    def _current_inputs(self, spec: ModelSpec) -> _GraphInputs:
        steps = [list(self.serving(step).values()) for step in spec.steps]
        return _GraphInputs(spec, steps, self._listeners_of(spec))

    def _listeners_of(self, spec: ModelSpec) -> list[ModelSpec]:
        """The serving graphs that it feeds, as they will be after this commit."""
        if spec.definition is None:
            return []
        serving = map(self._newest, self._serving_graphs().values())
        return [one for one in serving if one.definition and spec.name in one.definition.sources]

    def _newest(self, spec: ModelSpec) -> ModelSpec:
        pending = self._pending.get(spec.name)
        return pending if pending and not pending.is_like(spec) else spec

    def _build_and_switch(self, spec: ModelSpec) -> None:
        """Compiles a graph, and binds it to the steps that are serving. Raises ConfigError."""
        graphs = {name: self._newest(one) for name, one in self.graphs().items()}
        spec.refuse_cycle(steps_of(graphs))
        models = serving_configs(self.catalog)
        fed = [one.definition for one in self._listeners_of(spec) if one.definition]
        scope = Scope(models, self.definitions([*graphs.values(), spec]), fed, self.feeders)
        config, graph = spec.compile(scope, failed=self.catalog.keys() - models.keys())
        steps = {one for step in spec.steps for one in self.serving(step).values()}
        versions = {}
        with self.fused_steps.binding(spec, graph, models, self.catalog) as (graph, fused):
            for number in (*self.pinned(spec.name, spec.versions, self._pins()), *spec.versions):
                model = core_models.graph_scheduler(self._engine, config, number, graph)
                model.bind_steps()
                core_models.add_labels_and_cache(self._engine, model, config, spec.files.folder)
                versions[number] = LoadedVersion(
                    spec, config, model, graph=graph, steps=steps.union(fused), fused=fused
                )
        self._switch(spec.name, versions, spec.versions)
