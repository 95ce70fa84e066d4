"""The models of a server: those it starts with, and those that polls and requests change."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from pyruntime._core import Code, Error, GraphScheduler
from pyruntime.config.errors import ConfigError, as_utf8
from pyruntime.options import GRAPH_JSON_NAME, ControlMode, Options, RepositoryOptions
from pyruntime.repository.catalog import Version
from pyruntime.repository.finder import Finder
from pyruntime.repository.fused_steps import Fusions
from pyruntime.repository.graph_builder import GraphBuilder
from pyruntime.repository.index import Row, index_rows
from pyruntime.repository.lifecycle import ModelLifecycle
from pyruntime.repository.load_transaction import LoadTransaction
from pyruntime.repository.model_spec import ModelSpec
from pyruntime.repository.name_locks import NameLocks
from pyruntime.repository.runtime import Runtime
from pyruntime.repository.sources import overrides
from pyruntime.repository.sources.manifests.graph_source import definitions_in, unreadable_in
from pyruntime.repository.sources.model_source import Scratch
from pyruntime.repository.sources.polling import Poller, look_at
from pyruntime.repository.sources.stores import Listing, Stores
from pyruntime.repository.tasks import off_loop
from pyruntime.supervisor.gpus import open_gpus

if TYPE_CHECKING:
    from pyruntime.graphs.definition import Definition
    from pyruntime.repository.sources.manifests.kinds import ManifestKind

log = logging.getLogger("pyruntime")

_FEEDING_PAUSE_S = 0.02


class Repository:
    def __init__(
        self,
        runtime: Runtime,
        options: Options | RepositoryOptions,
        stores: Stores | None = None,
        manifest_kinds: Sequence[ManifestKind] = (),
    ) -> None:
        """`stores` are those of `options`, if the caller has opened them already."""
        if isinstance(options, RepositoryOptions):  # the server's other settings are the defaults
            options = Options(options, None, None, None, None, None)
        self._runtime = runtime
        runtime.model_control = self
        self._options = options.repository
        self._gpu_options = options.gpus
        self._exits_on_error = options.exits_on_error
        self._scratch = Scratch()
        self._stores = stores or Stores(options, self._scratch, manifest_kinds)
        self._fusions = Fusions(runtime, options.repository)
        self._builder = GraphBuilder(runtime.engine, options, self._fusions)
        self._lifecycle = ModelLifecycle(runtime.engine, self._builder)
        self.on_change(partial(self._fusions.retire_unbound, self._lifecycle))
        self._finder = Finder(options.repository, self._scratch, self._lifecycle)
        self._locks = NameLocks()
        self._asked_for: set[str] = set()  # as against loaded only for a graph's sake
        self._being_updated: set[str] = set()  # by a poll
        # What a poll did not switch, with its draft if it has one. A later change may mend it.
        self._behind: dict[str, ModelSpec | None] = {}
        self._poller: Poller | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        self.catalog = self._lifecycle.catalog
        self.feeders = self._builder.feeders

    def on_publish(self, watch: Callable[[Version], None]) -> None:
        """`watch` sees each version before it serves, and perhaps again later."""
        self._lifecycle.watchers.append(watch)

    def on_change(self, follow: Callable[[], None]) -> None:
        """`follow` is called when models have been loaded, replaced or unloaded."""
        self._lifecycle.followers.append(follow)

    def definition_of(self, name: str) -> Definition | None:
        """Of a graph from a manifest that is meant to serve, whether or not its steps let it."""
        draft = self._lifecycle.draft_of(name)
        return draft.definition if draft else None

    def graphs(self) -> dict[str, ModelSpec]:
        """Those of any dialect that are meant to serve, whether or not their steps let them."""
        return self._lifecycle.graphs()

    async def load(self) -> None:
        """Start-up. A model that fails is marked so in the catalog, and the others still load."""
        await open_gpus(self._runtime, self._gpu_options)
        options = self._options
        if options.control_mode is ControlMode.POLL and options.poll_s:
            look = await off_loop(partial(look_at, self._stores))
            groups = partial(self._lifecycle.groups, drafts={})
            listing, self._poller = look.listing, Poller(self._stores, options.poll_s, look, groups)
        else:
            listing = await off_loop(self._stores.listing)
        names = self._startup_names(listing)
        self._asked_for.update(names)
        for name in names:
            self._lifecycle.begin(name)
        batch = await self._run(*await self._read(names, listing))
        if self._poller:
            self._poller.note_outcome(names, batch.failures)
            self._spawn(self._poller.run(self._being_updated, self._on_poll))

    def with_open_sequences(self) -> list[str]:
        """The models and graphs whose clients have more of a sequence to send."""
        return sorted(
            {
                one.version.model.name
                for one in self._lifecycle.loaded()
                if one.version.model.is_stateful
                and one.version.model.backlog
                and not one.version.config.sequence_batching.iterative_sequence
            }
        )

    def send_batches(self) -> None:
        """At shutdown, the rows in a pipeline's batch must not wait for more."""
        for model in self._lifecycle.models():
            if isinstance(model, GraphScheduler):
                model.retire()
        self._runtime.engine.run_pass()

    def abandon_sequences(self) -> None:
        """At shutdown, a request must not wait for the slot of a sequence that cannot go on."""
        for model in self._lifecycle.models():
            model.abandon_all()
        self._runtime.engine.run_pass()

    async def unload(self) -> None:
        """Shutdown. Requests that have begun are answered first."""
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._finish_feeding()
        self._lifecycle.clear()
        await asyncio.gather(*self._lifecycle.retiring.values())
        self._scratch.close()

    async def index(self) -> list[Row]:
        try:
            listing = await off_loop(self._stores.listing)
        except ConfigError as error:
            log.warning("the index lists only the models that the server knows: %s", error)
            listing = {}
        return list(index_rows(self._lifecycle, listing))

    def known_rows(self) -> list[Row]:
        """The index, but for the models that are only in a store."""
        return list(index_rows(self._lifecycle, {}))

    async def load_model(
        self,
        name: str,
        config: str | None = None,
        files: Mapping[str, bytes] | None = None,
        folder: Path | str | None = None,
    ) -> None:
        """Load a model and its steps, or reload whatever has changed in them. Raises Error.

        `config` is JSON that replaces the model's configuration. `files` replace its folder, and
        have keys such as "file:1/model.py". `folder` holds the model, whatever its own name, in
        place of the repository; an ensemble's steps may then be the folders beside it.
        The load goes on if the caller is cancelled.
        """
        self.require_control()
        stopping = Error(Code.UNAVAILABLE, f"failed to load '{name}': the server is stopping")
        if self._is_closed:
            raise stopping
        task = self._spawn(self._load_model(name, config or None, files, folder))
        await asyncio.wait([task])
        if task.cancelled():
            raise stopping
        task.result()

    async def unload_model(self, name: str, dependents: bool = False) -> None:
        """Stop serving a model, and with `dependents` the steps that only it needed. Raises Error.

        It does not wait for the model's open requests, one of which may be the caller.
        """
        self.require_control()
        async with self._locks.hold(name):
            self._asked_for.discard(name)
            names = [name]
            for one in names if dependents else ():
                draft = self._lifecycle.draft_of(one)
                for step in draft.steps if draft else ():
                    is_needed = set(self._lifecycle.callers_of(step)).difference(names)
                    if not is_needed and step not in self._asked_for and step not in names:
                        names.append(step)
            self._log_unloading(names)
            self._lifecycle.commit(dict.fromkeys(names))

    async def wait_unloaded(self, name: str) -> None:
        """Wait until the versions of `name` that are no longer served have stopped."""
        retiring = self._lifecycle.retiring
        if tasks := [task for one, task in retiring.items() if one.draft.name == name]:
            await asyncio.wait(tasks)

    def require_control(self) -> None:
        if self._options.control_mode is not ControlMode.EXPLICIT:
            raise Error(
                Code.UNAVAILABLE,
                "explicit model load / unload is not allowed with --model-control-mode="
                f"{self._options.control_mode.value}; it needs --model-control-mode=explicit",
            )

    async def _finish_feeding(self) -> None:
        """Feeders call their pipelines by name, so those must serve until no more can be fed."""
        feeders = self.feeders.schedulers
        while feeders and any(one.backlog for one in (*feeders, *self._lifecycle.models())):
            await asyncio.sleep(_FEEDING_PAUSE_S)

    def _startup_names(self, listing: Listing) -> list[str]:
        options = self._options
        if missing := [name for name in options.fused_steps if name not in listing]:
            log.warning("--fuse-steps names %s, which the repository lacks", missing)
        if options.control_mode is ControlMode.NONE:
            return [*listing, *missing]  # which can never come, and so fail
        if options.control_mode is ControlMode.POLL:
            return list(listing)
        unreadable = unreadable_in(listing)
        names = list(options.startup_models)
        if names == ["*"]:
            names = [name for name in listing if name not in unreadable]
        if options.graph_json:
            names.append(GRAPH_JSON_NAME)
        if self._exits_on_error:
            names += unreadable
        else:  # no load request could clear its failure, so the server would never be ready
            for reason in unreadable.values():
                log.error("%s", reason)
        return names

    async def _load_model(
        self,
        name: str,
        config: str | None,
        files: Mapping[str, bytes] | None,
        folder: Path | str | None,
    ) -> None:
        try:
            if folder is None:
                overrides.check_name(name)
            listing = await off_loop(self._stores.listing)
            draft = await self._finder.requested(name, listing, config, files, folder)
        except ConfigError as error:
            _refuse_load(name, str(error))
        except OSError as error:  # clients match on Triton's text
            reason = f"failed to poll from model repository: {error.strerror}"
            is_clients = files and error.errno in overrides.BAD_NAME_ERRORS
            _refuse_load(name, reason, Code.INVALID_ARGUMENT if is_clients else Code.INTERNAL)
        if draft.errors:
            _refuse_load(name, "\n".join(draft.errors))
        self._asked_for.add(name)
        drafts, unread = await self._read(draft.steps, listing, root=draft)
        batch = await self._run(drafts, unread)
        own = {*drafts, *unread}
        if batch.misfits and batch.misfits.isdisjoint(drafts):
            # Their files may have been edited to fit. Then no order of single loads would do.
            drafts, unread = await self._read([*draft.steps, *batch.misfits], listing, root=draft)
            if all(
                one in drafts and self._lifecycle.differs(one, drafts[one]) for one in batch.misfits
            ):
                batch = await self._run(drafts, unread)
        if batch.failures:
            others = [
                f"{'its step ' if one in own else ''}'{one}': {why}"
                for one, why in batch.failures.items()
                if one != name and why != batch.failures.get(name)
            ]
            _refuse_load(name, "\n".join(others) or batch.failures[name])

    async def _read(
        self, names: Iterable[str], listing: Listing, root: ModelSpec | None = None
    ) -> tuple[dict[str, ModelSpec], dict[str, str]]:
        self._builder.listed = definitions_in(listing)
        return await self._finder.with_steps(names, listing, root)

    async def _run(
        self, drafts: dict[str, ModelSpec], unread: dict[str, str], removed: Iterable[str] = ()
    ) -> LoadTransaction:
        for draft in drafts.values():
            for warning in draft.warnings:
                log.warning("%s", warning)
        serving = set(self._lifecycle.served)
        batch = LoadTransaction(
            self._runtime, self._options, self._lifecycle, self._locks, self._scratch, drafts
        )
        await batch.run(removed, unread)
        unfused = await self._fusions.load_wanted(self._lifecycle, spared=serving)
        batch.failures |= {name: why for name, why in unfused.items() if name in drafts}
        return batch

    def _on_poll(self, listing: Listing, changed: set[str]) -> None:
        async def update() -> None:
            try:
                logged = {name: entry.reason for name, entry in self.catalog.items()}
                removed = changed - listing.keys()
                self._log_unloading(removed)
                drafts, unread = await self._read(sorted(changed - removed), listing)
                batch = await self._run(drafts, unread, removed)
                for name in changed:
                    self._behind.pop(name, None)
                    if name in batch.held_back or name in batch.failures:
                        self._behind[name] = drafts.get(name)
                    entry = self.catalog.get(name)
                    if entry and entry.reason not in ("", logged.get(name)):
                        log.error("failed to load %r: %s", name, entry.reason)
                assert self._poller
                self._poller.note_outcome(changed, batch.failures.keys() - batch.unfit)
            finally:
                self._being_updated.difference_update(changed)

        wanted = {name: draft for name, draft in self._behind.items() if draft}
        behind = self._behind.keys() - self._being_updated
        groups = self._lifecycle.groups(changed | behind, wanted)
        changed = changed.union(*(group for group in groups if group & changed))
        self._being_updated.update(changed)
        self._spawn(update())

    def _log_unloading(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._lifecycle.served:
                log.info("unloading %r", name)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_end)
        return task

    def _on_task_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self._scratch.tidy()
        if not task.cancelled() and not isinstance(error := task.exception(), Error | None):
            log.error("a change to the models failed", exc_info=error)


def _refuse_load(name: str, reason: str, code: Code = Code.INVALID_ARGUMENT) -> NoReturn:
    reason = as_utf8(reason)
    log.error("failed to load %r: %s", name[:300], reason)
    raise Error(code, f"failed to load {name[:300]!r}: {reason}") from None
