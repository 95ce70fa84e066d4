"""Loads drafts: all at once, except that a graph waits for its steps.

What a serving graph needs switches in one instant, or not at all. The rest serves once it is up.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from functools import partial

from pyruntime.config.errors import ConfigError
from pyruntime.options import RepositoryOptions
from pyruntime.repository.equipment import equip
from pyruntime.repository.lifecycle import Change, ModelLifecycle
from pyruntime.repository.loaded_version import LoadedVersion, Versions
from pyruntime.repository.model_spec import ModelSpec, copy_of
from pyruntime.repository.name_locks import NameLocks
from pyruntime.repository.runtime import Runtime
from pyruntime.repository.sources.model_source import Scratch
from pyruntime.repository.sources.snapshots import Snapshot
from pyruntime.repository.tasks import all_or_none, off_loop
from pyruntime.supervisor.instances import Instances
from pyruntime.supervisor.worker import WorkerError

log = logging.getLogger("pyruntime")

_FAILURES = (ConfigError, WorkerError, OSError)


class LoadTransaction:
    """The models of one start-up, poll or load request."""

    def __init__(
        self,
        runtime: Runtime,
        options: RepositoryOptions,
        lifecycle: ModelLifecycle,
        locks: NameLocks,
        scratch: Scratch,
        drafts: Mapping[str, ModelSpec],
    ) -> None:
        self.failures: dict[str, str] = {}
        self.held_back: set[str] = set()  # those that were ready, but did not switch
        self.misfits: set[str] = set()  # the serving graphs that would have gone down
        self.unfit: set[str] = set()  # those that failed for that
        self._runtime = runtime
        self._options = options
        self._lifecycle = lifecycle
        self._locks = locks
        self._scratch = scratch
        self._drafts = dict(drafts)
        self._settled = {name: asyncio.Event() for name in drafts}
        # Not shared between batches, or a load could wait for the place of one that waits for it.
        self._places = asyncio.Semaphore(options.load_concurrency or len(drafts))
        self._prepared: dict[str, Change] = {}

    async def run(self, removed: Iterable[str], unread: Mapping[str, str]) -> None:
        """`unread` are those that were to change too, but have no draft, and why."""
        self.failures |= unread
        self._drop_cycles()
        gone = set(removed)
        groups = self._lifecycle.groups({*self._drafts, *self.failures, *gone}, self._drafts)
        if alone := gone.difference(*groups):
            self._lifecycle.commit(dict.fromkeys(alone))

        async def switch(group: set[str]) -> None:
            for name in group & self._drafts.keys():
                await self._settled[name].wait()
            changes: dict[str, Change] = dict.fromkeys(group & gone)
            changes |= {
                one: self._prepared.pop(one) for one in list(self._prepared) if one in group
            }
            self._switch(changes, {one: why for one, why in self.failures.items() if one in group})

        async def load(name: str, draft: ModelSpec) -> None:
            for step in draft.steps:
                if step in self._drafts:
                    await self._settled[step].wait()
                if step in switches and name not in switches:
                    await switches[step]
            # No graph is bound to a model that does not serve yet, so that need not wait.
            is_bound = draft.is_graph or name in self._lifecycle.served
            await self._load(draft, waits=name in switches and is_bound)
            self._settled[name].set()

        tasks = [asyncio.create_task(switch(group)) for group in groups]
        switches = {name: task for group, task in zip(groups, tasks, strict=True) for name in group}
        try:
            await all_or_none([*tasks, *(load(*item) for item in self._drafts.items())])
        finally:
            for name, change in self._prepared.items():
                self._discard(name, change)

    def _drop_cycles(self) -> None:
        steps_of = {name: draft.steps for name, draft in self._drafts.items()}
        for name, draft in list(self._drafts.items()):
            try:
                draft.refuse_cycle(steps_of)
            except ConfigError as error:
                self._fail(draft, error)
                del self._drafts[name]

    async def _load(self, draft: ModelSpec, waits: bool) -> None:
        async with self._places, self._locks.hold(draft.name):
            try:
                change = draft if draft.is_graph else await self._start_with_retries(draft)
            except _FAILURES as error:
                self._fail(draft, error)
                return
            if waits:
                self._prepared[draft.name] = change
            else:
                self._switch({draft.name: change}, {})

    async def _start_with_retries(self, draft: ModelSpec) -> Versions:
        for _ in range(self._options.load_retries):
            try:
                return await self._start_versions(draft)
            except _FAILURES as error:
                log.warning("%r did not load, and is tried again: %s", draft.name, error)
        return await self._start_versions(draft)

    async def _start_versions(self, draft: ModelSpec) -> Versions:
        """Versions that have not changed keep their workers."""
        serving = self._lifecycle.served.get(draft.name, {})
        versions = {
            number: old
            for number in draft.versions
            if (old := serving.get(number))
            and old.version.model.is_ready
            and old.draft.identity(number) == draft.identity(number)
        }
        numbers = [number for number in draft.versions if number not in versions]
        if numbers:
            began = time.monotonic()
            self._lifecycle.begin(draft.name)
            groups = {}
            for number in numbers:
                snapshot = await off_loop(partial(Snapshot, draft.files, number, self._scratch))
                groups[number] = Instances(self._runtime, self._options, draft, number, snapshot)
            try:
                await all_or_none(group.load() for group in groups.values())
                for group in groups.values():
                    await off_loop(group.snapshot.settle)
                    model, config = group.version.model, group.version.config
                    equip(self._runtime.engine, model, config, draft.files.folder)
            except BaseException:
                await all_or_none(group.unload() for group in groups.values())
                raise
            versions |= {
                n: LoadedVersion(group.version, draft, group) for n, group in groups.items()
            }
            listed = ", ".join(map(str, numbers))
            log.info("loaded %r version %s in %.2f s", draft.name, listed, time.monotonic() - began)
        return dict(sorted(versions.items()))

    def _switch(self, changes: dict[str, Change], causes: dict[str, str]) -> None:
        """Make all the changes, unless there are `causes` not to, or a graph would not fit."""
        for name, change in changes.items():
            if isinstance(change, dict) and any(one.is_retired for one in change.values()):
                causes[name] = "another request changed it while it was loading"
        causes = causes or self._blame_misfits(changes)
        if causes:
            changes = self._refuse(changes, causes)
        for name, change in changes.items():
            for one in change.values() if isinstance(change, dict) else ():
                draft = self._drafts[name]  # a version that kept its workers has an earlier one
                one.version.config.version_policy.CopyFrom(copy_of(draft.config).version_policy)
                one.draft.is_overridden = draft.is_overridden
        self.failures |= self._lifecycle.commit(changes)

    def _blame_misfits(self, changes: Mapping[str, Change]) -> dict[str, str]:
        """A graph that was edited is to blame itself. For any other, all that changed is."""
        if not (misfits := self._lifecycle.misfits(changes)):
            return {}
        self.misfits.update(misfits)
        edited = [name for name, change in changes.items() if self._lifecycle.differs(name, change)]
        causes = {name: why for name, why in misfits.items() if name in edited}
        if others := [name for name in misfits if name not in edited]:
            why = "\n".join(f"the graph {name!r} would not fit: {misfits[name]}" for name in others)
            causes = dict.fromkeys(edited or changes, why) | causes
        self.unfit.update(causes)
        return causes

    def _refuse(self, changes: Mapping[str, Change], causes: dict[str, str]) -> dict[str, Change]:
        """Returns the changes that can still be made: those to graphs that do not serve."""
        self.failures |= causes
        culprit, why = next(iter(causes.items()))
        shared = f"it switches together with {culprit!r}, which did not load: {why}"
        rest = {}
        for name, change in changes.items():
            if name not in self._lifecycle.served and isinstance(change, ModelSpec):
                rest[name] = change
                continue
            if name in causes or self._lifecycle.differs(name, change):
                versions = self._drafts[name].versions if name in self._drafts else ()
                self._lifecycle.fail(name, causes.get(name, shared), versions)
                self.held_back.add(name)
            self._discard(name, change)
        return dict(rest)

    def _discard(self, name: str, change: Change) -> None:
        if isinstance(change, dict):
            for number, one in change.items():
                if self._lifecycle.served.get(name, {}).get(number) is not one:
                    self._lifecycle.retire(one)

    def _fail(self, draft: ModelSpec, error: Exception) -> None:
        self.failures[draft.name] = draft.explain(error)
        self._lifecycle.fail(draft.name, self.failures[draft.name], draft.versions)
