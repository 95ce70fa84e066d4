"""Which versions answer to each name. A change is made in one step, which no request sees half of.

A graph is bound to the versions that its steps had when it was built. When a step changes, or a
graph that it feeds does, it is checked and built again. Runs under way finish on the old steps.
A version that a graph pins is kept, though its model's policy selects only later ones.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass

from pyruntime import _core
from pyruntime._core import Code
from pyruntime.config.errors import ConfigError, as_utf8
from pyruntime.repository.catalog import Catalog, Entry, State, Version
from pyruntime.repository.dry_run import misfits
from pyruntime.repository.graph_builder import GraphBuilder
from pyruntime.repository.load_groups import groups_of, steps_first, with_steps
from pyruntime.repository.loaded_version import LoadedVersion, Versions
from pyruntime.repository.model_spec import ModelSpec

log = logging.getLogger("pyruntime")

UNLOADED = "unloaded"  # Triton's reason, which clients match on

# Versions whose workers are up, a graph to build, or None to unload.
Change = Versions | ModelSpec | None


@dataclass
class _Graph:
    """A graph that is wanted, whether or not its steps let it serve."""

    draft: ModelSpec
    # Both are as they were when it was last built.
    steps: list[list[LoadedVersion] | None]
    listeners: list[ModelSpec]


class ModelLifecycle:
    def __init__(self, engine: _core.Engine, builder: GraphBuilder) -> None:
        self.catalog: Catalog = {}
        self.served: dict[str, Versions] = {}
        self.absent: dict[str, dict[int, str]] = {}  # versions that went or failed, and why
        self.retiring: dict[LoadedVersion, asyncio.Task[None]] = {}
        self.watchers: list[Callable[[Version], None]] = []  # told of each version before it serves
        self.followers: list[Callable[[], None]] = []  # told after each commit
        self._graphs: dict[str, _Graph] = {}
        self._coming: dict[str, ModelSpec] = {}  # the graphs that a commit has yet to adopt
        self._engine = engine
        self._builder = builder

    def draft_of(self, name: str) -> ModelSpec | None:
        if name in self._graphs:
            return self._graphs[name].draft
        return next((one.draft for one in reversed(self.served.get(name, {}).values())), None)

    def graphs(self) -> dict[str, ModelSpec]:
        return {name: one.draft for name, one in self._graphs.items()}

    def loaded(self) -> list[LoadedVersion]:
        """Those that serve, and those that are retiring."""
        serving = (one for versions in self.served.values() for one in versions.values())
        return [*serving, *self.retiring]

    def models(self) -> list[_core.Model]:
        return [one.version.model for one in self.loaded()]

    def callers_of(self, name: str) -> list[str]:
        return [caller for caller, one in self._graphs.items() if name in one.draft.steps]

    def groups(self, names: Set[str], drafts: Mapping[str, ModelSpec]) -> list[set[str]]:
        """Those of `names` that serving graphs need, now or as `drafts` have them, by graph."""
        steps_of = {name: one.draft.steps for name, one in self._graphs.items()}
        for name, draft in drafts.items():
            if draft.is_graph:
                steps_of[name] = [*steps_of.get(name, ()), *draft.steps]
        return groups_of(names, steps_of.keys() & self.served.keys(), steps_of)

    def pinned(self, name: str, selected: Collection[int], pins: Set[tuple[str, int]]) -> Versions:
        """What must serve beside the `selected` versions. None of it may be the latest."""
        return {
            number: one
            for number, one in self.served.get(name, {}).items()
            if (name, number) in pins and number not in selected and number < max(selected)
        }

    def differs(self, name: str, change: Change) -> bool:
        """Whether it is a change at all."""
        if isinstance(change, ModelSpec):
            return name not in self._graphs or not _are_alike(self._graphs[name].draft, change)
        serving = self.served.get(name, {})
        return (change or {}) != {n: one for n, one in serving.items() if not one.is_kept}

    def misfits(self, changes: Mapping[str, Change]) -> dict[str, str]:
        """The serving graphs that these changes would take down, and why."""
        return misfits(self, self._builder, changes)

    def begin(self, name: str) -> None:
        if name not in self.served:
            self.catalog[name] = Entry(name)
            self._engine.explain_absence(name, Code.UNAVAILABLE, "is still loading")

    def fail(self, name: str, reason: str, versions: Iterable[int] = ()) -> None:
        """Whatever serves under this name goes on serving."""
        reason = as_utf8(reason)
        serving = self.served.get(name, {})
        self._forget_failures(name)
        self.absent.setdefault(name, {}).update({n: reason for n in versions if n not in serving})
        if serving:
            if reason != self.catalog[name].refused_reload:  # a poll tries again and again
                log.error("failed to reload %r, which goes on as it was: %s", name, reason)
            self.catalog[name].refused_reload = reason
        else:
            self.catalog[name] = Entry(name, State.UNAVAILABLE, reason)
            self._engine.explain_absence(name, Code.NOT_FOUND, f"failed to load: {reason}")

    def commit(self, changes: Mapping[str, Change]) -> dict[str, str]:
        """Make the changes, each graph's after its steps'. Returns the failures."""
        failures = {}
        self._coming = {name: one for name, one in changes.items() if isinstance(one, ModelSpec)}
        for name, change in changes.items():
            if not isinstance(change, ModelSpec):
                self._graphs.pop(name, None)
                self._publish(name, self._with_pinned(name, change) if change else {})
        steps_of = {name: one.steps for name, one in (self.graphs() | self._coming).items()}
        for name in steps_first(self._coming, steps_of):
            self._follow_changes()
            if failure := self._adopt(self._coming.pop(name)):
                failures[name] = failure
        self._follow_changes()
        while self._release_unpinned():
            self._follow_changes()
        for name in changes.keys() & self.served.keys() - failures.keys():
            self.catalog[name].refused_reload = ""
            if kept := [number for number, one in self.served[name].items() if one.is_kept]:
                log.warning(
                    "%r keeps version %s as it was loaded, because an ensemble pins it; add it to "
                    "version_policy, or the server will not load it at its next start",
                    name,
                    ", ".join(map(str, kept)),
                )
        for follow in self.followers:
            follow()
        return failures

    def rebuild(self, name: str) -> None:
        """Build a graph again, if it is serving, and stop serving it if that fails."""
        if name in self._graphs and name in self.served:
            self._rebuild(self._graphs[name].draft, has_same_steps=False)
        self.commit({})

    def clear(self) -> None:
        self.commit(dict.fromkeys([*self.catalog, *self._graphs]))

    def retire(self, one: LoadedVersion) -> None:
        if not one.is_retired:
            one.is_retired = True
            self.retiring[one] = asyncio.create_task(one.drain_and_stop())
            self.retiring[one].add_done_callback(lambda _: self.retiring.pop(one))

    def _pins(self) -> set[tuple[str, int]]:
        drafts = (*(one.draft for one in self._graphs.values()), *self._coming.values())
        return {pin for draft in drafts for pin in draft.pins}

    def _with_pinned(self, name: str, selected: Versions) -> Versions:
        versions = self.pinned(name, selected, self._pins()) | selected
        for number, one in versions.items():
            one.is_kept = number not in selected
        return dict(sorted(versions.items()))

    def _release_unpinned(self) -> bool:
        """Returns whether any version went."""
        pins, has_released = self._pins(), False
        for name, versions in list(self.served.items()):
            needed = {n: one for n, one in versions.items() if not one.is_kept or (name, n) in pins}
            if needed != versions:
                self._publish(name, needed)
                has_released = True
        return has_released

    def _publish(self, name: str, versions: Versions) -> None:
        for number, one in versions.items():
            if (replaced := self.served.get(name, {}).get(number, one)) is not one:
                one.version.count_on_from(replaced.version)
            for watch in self.watchers:
                watch(one.version)
        self._engine.publish(name, [one.version.model for one in versions.values()])
        self._forget_failures(name)
        absent = self.absent.setdefault(name, {})
        for number, old in self.served.pop(name, {}).items():
            absent[number] = UNLOADED
            if versions.get(number) is not old:
                self.retire(old)
        for number in versions:
            absent.pop(number, None)
        if not absent:
            del self.absent[name]
        if versions:
            self.served[name] = versions
            loaded = {number: one.version for number, one in versions.items()}
            refused = self.catalog[name].refused_reload if name in self.catalog else ""
            self.catalog[name] = Entry(name, State.READY, versions=loaded, refused_reload=refused)
        elif self.catalog.pop(name, None):
            why = "has no available versions: it was unloaded"
            self._engine.explain_absence(name, Code.NOT_FOUND, why)

    def _forget_failures(self, name: str) -> None:
        if absent := self.absent.get(name):
            self.absent[name] = {n: reason for n, reason in absent.items() if reason == UNLOADED}

    def _adopt(self, draft: ModelSpec) -> str | None:
        """Serve a graph from a new draft, or return why not."""
        name = draft.name
        old, new = self._graphs.get(name), self._as_of_now(draft)
        if old and name in self.served and old.steps == new.steps and _are_alike(old.draft, draft):
            return None
        try:
            self._publish(name, self._build(draft))
        except ConfigError as error:
            self.fail(name, failure := draft.explain(error), draft.versions)
            if name not in self.served:
                self._graphs[name] = new
            return failure
        self._graphs[name] = new
        if draft.definition:
            log.info("loaded the graph %r from %s", name, draft.files.label)
        return None

    def _follow_changes(self) -> None:
        while stale := self._next_stale():
            for name in stale:
                old = self._graphs[name]
                new = self._graphs[name] = self._as_of_now(old.draft)
                self._rebuild(new.draft, has_same_steps=new.steps == old.steps)

    def _next_stale(self) -> list[str]:
        """A graph waits for those below it, or it might meet some new steps and some old."""
        stale = [
            name
            for name, one in self._graphs.items()
            if name not in self._coming and one != self._as_of_now(one.draft)
        ]
        due = {*stale, *self._coming}
        serving = {
            name: one.draft.steps for name, one in self._graphs.items() if name in self.served
        }
        return [name for name in stale if with_steps(name, serving) & due == {name}]

    def _rebuild(self, draft: ModelSpec, has_same_steps: bool) -> None:
        name = draft.name
        if gone := [step for step in draft.steps if not self._has_settled(step)]:
            if name in self.served:
                log.info("%s %r is unloaded until its step %r returns", _kind(draft), name, gone[0])
            self._publish(name, {})
            why = f"has no available versions: its step '{gone[0]}' is not loaded"
            self._engine.explain_absence(name, Code.NOT_FOUND, why)
            return
        try:
            self._publish(name, self._build(draft))
        except ConfigError as error:
            if name in self.served and not has_same_steps:
                reason = draft.explain(error)
                log.error("%s %r no longer fits its steps: %s", _kind(draft), name, reason)
                self._publish(name, {})
            self.fail(name, draft.explain(error), draft.versions)

    def _has_settled(self, name: str) -> bool:
        return name in self.catalog and self.catalog[name].state is not State.LOADING

    def _as_of_now(self, draft: ModelSpec) -> _Graph:
        steps = [
            list(self.served[step].values()) if step in self.served else None
            for step in draft.steps
        ]
        return _Graph(draft, steps, self._listeners_of(draft))

    def _listeners_of(self, draft: ModelSpec) -> list[ModelSpec]:
        """The graphs that it feeds: those that are serving, in the form that they are to have."""
        if draft.definition is None:
            return []
        serving = (
            self._newest(one.draft) for name, one in self._graphs.items() if name in self.served
        )
        return [one for one in serving if one.definition and draft.name in one.definition.sources]

    def _newest(self, draft: ModelSpec) -> ModelSpec:
        coming = self._coming.get(draft.name)
        return coming if coming and not _are_alike(coming, draft) else draft

    def _build(self, draft: ModelSpec) -> Versions:
        failed = self.catalog.keys() - self.served.keys()
        graphs = {name: self._newest(one.draft) for name, one in self._graphs.items()}
        numbers = sorted([*self.pinned(draft.name, draft.versions, self._pins()), *draft.versions])
        listeners = self._listeners_of(draft)
        return self._builder.build(draft, numbers, self.served, failed, graphs, listeners)


def _kind(draft: ModelSpec) -> str:
    return "ensemble" if draft.is_ensemble else "graph"


def _are_alike(one: ModelSpec, other: ModelSpec) -> bool:
    return (one.config, one.versions, one.files.stamps) == (
        other.config,
        other.versions,
        other.files.stamps,
    )
