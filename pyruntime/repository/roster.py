"""Which versions answer to each name. A change is made in one step, which no request sees half of.

An ensemble is bound to the versions that its steps had when it was built. When a step changes, the
ensemble is checked and built again, and runs under way finish on the old steps.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from pyruntime import _core
from pyruntime.config.errors import ConfigError, refuse
from pyruntime.graphs.ensemble import compile_ensemble, cycle_problems, failed_steps
from pyruntime.repository import lowering
from pyruntime.repository.catalog import Catalog, Entry, State, Version
from pyruntime.repository.drafts import Draft, copy_of
from pyruntime.repository.equipment import equip
from pyruntime.repository.served import Served, Versions

log = logging.getLogger("pyruntime")

UNLOADED = "unloaded"  # Triton's reason, which clients match on

# Versions whose workers are up, an ensemble to build, or None to unload.
Change = Versions | Draft | None


@dataclass
class _Ensemble:
    """An ensemble that is wanted, whether or not its steps let it serve."""

    draft: Draft
    steps: list[list[Served] | None]  # as they were when it was last built


class Roster:
    def __init__(self, engine: _core.Engine) -> None:
        self.catalog: Catalog = {}
        self.served: dict[str, Versions] = {}
        self.absent: dict[str, dict[int, str]] = {}  # versions that went or failed, and why
        self.retiring: dict[Served, asyncio.Task[None]] = {}
        self.watchers: list[Callable[[Version], None]] = []  # told of each version before it serves
        self._ensembles: dict[str, _Ensemble] = {}
        self._engine = engine

    def draft_of(self, name: str) -> Draft | None:
        if name in self._ensembles:
            return self._ensembles[name].draft
        return next((one.draft for one in self.served.get(name, {}).values()), None)

    def callers_of(self, name: str) -> list[str]:
        return [caller for caller, one in self._ensembles.items() if name in one.draft.steps]

    def begin(self, name: str) -> None:
        if name not in self.served:
            self.catalog[name] = Entry(name)
            self._engine.explain_absence(name, "is still loading")

    def fail(self, name: str, reason: str, versions: Iterable[int] = ()) -> None:
        """Whatever serves under this name goes on serving."""
        reason = reason.encode(errors="backslashreplace").decode()
        serving = self.served.get(name, {})
        self._forget_failures(name)
        self.absent.setdefault(name, {}).update({n: reason for n in versions if n not in serving})
        if serving:
            log.error("failed to reload %r, which goes on as it was: %s", name, reason)
        else:
            self.catalog[name] = Entry(name, State.UNAVAILABLE, reason)
            self._engine.explain_absence(name, f"failed to load: {reason}")

    def commit(self, changes: Mapping[str, Change]) -> dict[str, str]:
        """Make the changes, in which steps come before their ensembles. Returns the failures."""
        failures = {}
        drafts = {name: one for name, one in changes.items() if isinstance(one, Draft)}
        for name, change in changes.items():
            if not isinstance(change, Draft):
                self._ensembles.pop(name, None)
                self._publish(name, change or {})
        for name, draft in list(drafts.items()):
            self._follow_steps(but=drafts)
            del drafts[name]
            if failure := self._adopt(draft):
                failures[name] = failure
        self._follow_steps(but=drafts)
        return failures

    def clear(self) -> None:
        self.commit(dict.fromkeys([*self.catalog, *self._ensembles]))

    def retire(self, one: Served) -> None:
        if not one.is_retired:
            one.is_retired = True
            self.retiring[one] = asyncio.create_task(one.drain_and_stop())
            self.retiring[one].add_done_callback(lambda _: self.retiring.pop(one))

    def _publish(self, name: str, versions: Versions) -> None:
        for one in versions.values():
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
            self.catalog[name] = Entry(name, State.READY, versions=loaded)
        elif self.catalog.pop(name, None):
            self._engine.explain_absence(name, "has no available versions: it was unloaded")

    def _forget_failures(self, name: str) -> None:
        if absent := self.absent.get(name):
            self.absent[name] = {n: reason for n, reason in absent.items() if reason == UNLOADED}

    def _adopt(self, draft: Draft) -> str | None:
        """Serve an ensemble from a new draft, or return why not."""
        name, steps = draft.name, self._steps_of(draft)
        old = self._ensembles.get(name)
        if old and name in self.served and old.steps == steps and _are_alike(old.draft, draft):
            return None
        try:
            self._publish(name, self._build(draft))
        except ConfigError as error:
            self.fail(name, failure := draft.explain(error), draft.versions)
            if name not in self.served:
                self._ensembles[name] = _Ensemble(draft, steps)
            return failure
        self._ensembles[name] = _Ensemble(draft, steps)
        return None

    def _follow_steps(self, but: Mapping[str, Draft]) -> None:
        while stale := [
            one
            for name, one in self._ensembles.items()
            if name not in but and one.steps != self._steps_of(one.draft)
        ]:
            for ensemble in stale:
                ensemble.steps = self._steps_of(ensemble.draft)
                self._rebuild(ensemble.draft)

    def _rebuild(self, draft: Draft) -> None:
        name = draft.name
        if gone := [step for step in draft.steps if not self._has_settled(step)]:
            if name in self.served:
                log.info("ensemble %r is unloaded until its step %r returns", name, gone[0])
            self._publish(name, {})
            why = f"has no available versions: its step '{gone[0]}' is not loaded"
            self._engine.explain_absence(name, why)
            return
        try:
            self._publish(name, self._build(draft))
        except ConfigError as error:
            if name in self.served:
                log.error("ensemble %r no longer fits its steps: %s", name, draft.explain(error))
            self._publish(name, {})
            self.fail(name, draft.explain(error), draft.versions)

    def _has_settled(self, name: str) -> bool:
        return name in self.catalog and self.catalog[name].state is not State.LOADING

    def _steps_of(self, draft: Draft) -> list[list[Served] | None]:
        return [
            list(self.served[step].values()) if step in self.served else None
            for step in draft.steps
        ]

    def _build(self, draft: Draft) -> Versions:
        folder, config = draft.files.folder, copy_of(draft.config)
        steps_of = {name: one.draft.steps for name, one in self._ensembles.items()}
        refuse(folder, cycle_problems(config, steps_of))
        refuse(folder, failed_steps(config, self.catalog.keys() - self.served.keys()))
        loaded = {
            name: {number: one.version.config for number, one in versions.items()}
            for name, versions in self.served.items()
        }
        graph = compile_ensemble(config, folder, loaded)
        steps = {one for step in draft.steps for one in self.served[step].values()}
        versions = {}
        for number in draft.versions:
            router = lowering.router(self._engine, config, number, graph)
            router.bind_steps()
            equip(self._engine, router, config, folder)
            versions[number] = Served(Version(config, router), draft, steps=steps)
        return versions


def _are_alike(one: Draft, other: Draft) -> bool:
    return (one.config, one.versions, one.files.stamps) == (
        other.config,
        other.versions,
        other.files.stamps,
    )
