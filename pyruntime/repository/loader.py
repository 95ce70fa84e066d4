"""Loads a set of models at once: reads them, starts their workers, and switches to them.

The models that a serving graph needs switch together, or not at all, and only if a dry run finds
that it would still fit. Any other model serves as soon as it is up. A graph waits for its steps.
"""

from __future__ import annotations

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from pyruntime._core import Code, Error
from pyruntime.common.tasks import all_or_none, off_loop
from pyruntime.config.errors import ConfigError, choices
from pyruntime.graphs.definition import Scope
from pyruntime.graphs.steps import reachable, steps_first
from pyruntime.options.fields import ControlMode
from pyruntime.repository.catalog import serving_configs
from pyruntime.repository.core_models import labels_of
from pyruntime.repository.fused_steps import fused_groups
from pyruntime.repository.lifecycle import Change, ModelLifecycle
from pyruntime.repository.loaded_version import Versions
from pyruntime.repository.model_spec import ModelSpec, SpecReader, steps_of
from pyruntime.repository.placement import shared_hosts
from pyruntime.repository.sources.manifests.graph_source import definitions_in, unreadable_in
from pyruntime.repository.sources.stores import Listing
from pyruntime.repository.version_loader import LOAD_ERRORS, VersionLoader
from pyruntime.supervisor.hosts import Host
from pyruntime.supervisor.runtime import loading_caller

log = logging.getLogger("pyruntime")

_MOST_READS_AT_ONCE = 8


class ModelLocks:
    """A lock for each model. There is none over all, since one model's load may ask for another."""

    def __init__(self) -> None:
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # For each lock, the `loading_caller` of everyone who holds it or waits for it.
        self._users: defaultdict[str | None, Counter[str | None]] = defaultdict(Counter)

    @asynccontextmanager
    async def hold(self, name: str) -> AsyncIterator[None]:
        """Raises Error if the model's own load is waiting, directly or not, for this caller."""
        user = loading_caller.get()
        if user is not None and name in reachable(user, self._users):
            through = "" if name == user else f" through {user!r}"
            problem = f"model {name!r} is still loading, and would wait for itself{through}"
            raise Error(Code.INVALID_ARGUMENT, problem)
        self._users[name] += Counter([user])
        try:
            async with self._locks[name]:
                yield
        finally:
            self._users[name] -= Counter([user])
            if not self._users[name]:
                del self._users[name], self._locks[name]


@dataclass(eq=False)
class LoadTransaction:
    """The models of one start-up, poll or load request."""

    reader: SpecReader
    lifecycle: ModelLifecycle
    locks: ModelLocks
    specs: dict[str, ModelSpec] = field(default_factory=dict)  # what to load
    # The outcome. Before `run`, the failures are the models that could not be read.
    failures: dict[str, str] = field(default_factory=dict)
    held_back: set[str] = field(default_factory=set)  # they were up, but did not switch
    broken_graphs: set[str] = field(default_factory=set)  # the switch would have broken these
    blamed: set[str] = field(default_factory=set)  # models refused for breaking a graph

    def fail(self, name: str, reason: str, numbers: Iterable[int] = ()) -> None:
        self.failures[name] = reason
        self.lifecycle.fail(name, reason, numbers)

    async def read(
        self, names: Iterable[str], listing: Listing, root: ModelSpec | None = None
    ) -> LoadTransaction:
        """Reads `names`, and in explicit mode their steps. `root` is a graph that uses them."""
        self.lifecycle.manifest_definitions = definitions_in(listing)
        if root:
            self.specs[root.name] = root
        seen = set(self.specs)
        reads = asyncio.Semaphore(_MOST_READS_AT_ONCE)

        async def read(name: str, is_step: bool) -> None:
            loaded = self.lifecycle.spec_of(name)
            if name in seen or (is_step and loaded and loaded.is_overridden):
                return
            if name not in listing:
                if not is_step:
                    self.fail(name, not_listed(listing, name))
                return
            seen.add(name)
            try:
                async with reads:
                    spec = await off_loop(self.reader.read, name, listing[name])
                spec.refuse_errors()
            except ConfigError as error:
                self.fail(name, str(error))
                return
            self.specs[name] = spec
            if self.reader.options.control_mode is ControlMode.EXPLICIT:
                await all_or_none(read(step, True) for step in spec.steps)

        await all_or_none(read(name, root is not None) for name in names)
        return self

    async def run(self, removed: Iterable[str] = ()) -> None:
        """Loads the specs, and unloads the `removed` models."""
        for spec in self.specs.values():
            for warning in spec.warnings:
                log.warning("%s", warning)
        were_serving = set(filter(self.lifecycle.is_serving, self.lifecycle.catalog))
        await self._load_all(self._without_cycles(), set(removed))
        unfused = await self.lifecycle.fused_steps.load_wanted(self.lifecycle.rebuild, were_serving)
        self.failures |= {name: why for name, why in unfused.items() if name in self.specs}

    def _without_cycles(self) -> dict[str, ModelSpec]:
        specs, steps = dict(self.specs), steps_of(self.specs)
        for name, spec in self.specs.items():
            try:
                spec.refuse_cycle(steps)
            except ConfigError as error:
                self.fail(name, spec.explain(error), spec.versions)
                del specs[name]
        return specs

    async def _load_all(self, specs: Mapping[str, ModelSpec], removed: set[str]) -> None:
        groups = self.lifecycle.groups({*specs, *self.failures, *removed}, specs)
        if alone := removed.difference(*groups):
            self.lifecycle.commit(dict.fromkeys(alone))
        hosts = shared_hosts(
            self.lifecycle.runtime, specs, {**self.lifecycle.graphs(), **specs}.values()
        )
        attempted = {name: asyncio.Event() for name in specs}
        prepared: dict[str, Change] = {}  # they are up, and wait for the rest of their group
        # Not shared between transactions: a model that loads another would wait for its own slot.
        slots = asyncio.Semaphore(self.reader.options.load_concurrency or len(specs))

        async def switch(group: set[str]) -> None:
            for name in group & specs.keys():
                await attempted[name].wait()
            changes: dict[str, Change] = dict.fromkeys(group & removed)
            changes |= {name: prepared.pop(name) for name in list(prepared) if name in group}
            self._switch(changes, {one: why for one, why in self.failures.items() if one in group})

        async def load(name: str, spec: ModelSpec) -> None:
            for step in spec.steps:
                if step in specs:
                    await attempted[step].wait()
                if step in switches and name not in switches:
                    await switches[step]
            # No graph is bound to a model that does not serve yet, so that one need not wait.
            waits = name in switches and (spec.is_graph or self.lifecycle.is_serving(name))
            async with slots, self.locks.hold(name):
                try:
                    change = (
                        spec if spec.is_graph else await self._start_workers(spec, hosts.get(name))
                    )
                except LOAD_ERRORS as error:
                    self.fail(name, spec.explain(error), spec.versions)
                else:
                    if waits:
                        prepared[name] = change
                    else:
                        self._switch({name: change}, {})
            attempted[name].set()

        tasks = [asyncio.create_task(switch(group)) for group in groups]
        switches = {name: task for group, task in zip(groups, tasks, strict=True) for name in group}
        try:
            await all_or_none([*tasks, *(load(*item) for item in specs.items())])
        finally:
            for name, change in prepared.items():
                self._discard(name, change)

    async def _start_workers(self, spec: ModelSpec, host: Host | None) -> Versions:
        self.lifecycle.begin(spec.name)
        options = self.reader.options
        loader = VersionLoader(self.lifecycle.runtime, options, self.reader.scratch, spec, host)
        for _ in range(options.load_retries):
            try:
                return await loader.load(self.lifecycle.serving(spec.name))
            except LOAD_ERRORS as error:
                log.warning("%r did not load, and is tried again: %s", spec.name, error)
        return await loader.load(self.lifecycle.serving(spec.name))

    def _switch(self, changes: dict[str, Change], causes: dict[str, str]) -> None:
        """Makes all the changes, unless there are `causes` not to, or they would break a graph."""
        for name, change in changes.items():
            if any(one.is_retired for one in _versions_in(change).values()):
                causes[name] = "another request changed it while it was loading"
        if causes := causes or self._blame_for_broken_graphs(changes):
            changes = self._refuse(changes, causes)
        for name, change in changes.items():
            for one in _versions_in(change).values():
                spec = self.specs[name]  # a version that kept its workers has an earlier one
                assert spec.config is not None
                one.config.version_policy.CopyFrom(spec.config.version_policy)
                one.spec.is_overridden = spec.is_overridden
        self.failures |= self.lifecycle.commit(changes)

    def _blame_for_broken_graphs(self, changes: Mapping[str, Change]) -> dict[str, str]:
        """A graph that was edited is blamed itself. For any other, everything that changed is."""
        if not (broken := _dry_run(self.lifecycle, changes)):
            return {}
        self.broken_graphs.update(broken)
        edited = [name for name, change in changes.items() if self.lifecycle.differs(name, change)]
        causes = {name: why for name, why in broken.items() if name in edited}
        if others := [name for name in broken if name not in edited]:
            why = "\n".join(f"the graph {name!r} would not fit: {broken[name]}" for name in others)
            causes = dict.fromkeys(edited or changes, why) | causes
        self.blamed.update(causes)
        return causes

    def _refuse(self, changes: Mapping[str, Change], causes: dict[str, str]) -> dict[str, Change]:
        """Returns the changes that can still be made: those to graphs that are not serving."""
        self.failures |= causes
        culprit, why = next(iter(causes.items()))
        shared = f"it switches together with {culprit!r}, which did not load: {why}"
        rest: dict[str, Change] = {}
        for name, change in changes.items():
            if isinstance(change, ModelSpec) and not self.lifecycle.is_serving(name):
                rest[name] = change
                continue
            if name in causes or self.lifecycle.differs(name, change):
                numbers = self.specs[name].versions if name in self.specs else ()
                self.lifecycle.fail(name, causes.get(name, shared), numbers)
                self.held_back.add(name)
            self._discard(name, change)
        return rest

    def _discard(self, name: str, change: Change) -> None:
        for number, one in _versions_in(change).items():
            if self.lifecycle.serving(name).get(number) is not one:
                self.lifecycle.retire(one)


def _dry_run(lifecycle: ModelLifecycle, changes: Mapping[str, Change]) -> dict[str, str]:
    """The serving graphs that the changes would break, and why. Unloading a step breaks none."""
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


def _versions_in(change: Change) -> Versions:
    return change if isinstance(change, dict) else {}


def not_listed(listing: Listing, name: str) -> str:
    hint = choices(name, listing) if listing else "it has no models"
    missing = f"there is no such model in the repository; {hint}"
    return "\n".join([missing, *unreadable_in(listing).values()])
