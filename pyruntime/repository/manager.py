"""The server's interface to its models: start-up, load and unload requests, shutdown."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any

from pyruntime._core import Code, Error, GraphScheduler, Model
from pyruntime.common.tasks import off_loop, spawn
from pyruntime.config.errors import ConfigError
from pyruntime.graphs.definition import Definition
from pyruntime.options import GRAPH_JSON_NAME, ControlMode, Options
from pyruntime.repository.graph_builder import GraphBuilder
from pyruntime.repository.index import Row, index_rows
from pyruntime.repository.lifecycle import ModelLifecycle
from pyruntime.repository.loaded_version import LoadedVersion
from pyruntime.repository.loader import Loader
from pyruntime.repository.model_spec import ModelSpec
from pyruntime.repository.polling import Poller, scan
from pyruntime.repository.sources.manifests.graph_source import unreadable_in
from pyruntime.repository.sources.stores import Listing, Stores
from pyruntime.supervisor.gpus import open_gpus
from pyruntime.supervisor.runtime import Runtime

log = logging.getLogger("pyruntime")


class Repository:
    def __init__(self, runtime: Runtime, options: Options, stores: Stores) -> None:
        runtime.model_control = self
        self._runtime = runtime
        self._options = options
        self._stores = stores
        self._lifecycle = ModelLifecycle(runtime, GraphBuilder(runtime, options.repository))
        self._loader = Loader(runtime, options.repository, stores, self._lifecycle)
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        self.catalog = self._lifecycle.catalog
        self.feeders = self._lifecycle.builder.feeders

    def on_publish(self, callback: Callable[[LoadedVersion], None]) -> None:
        """`callback` gets each version before it serves, and perhaps again later."""
        self._lifecycle.before_serving.append(callback)

    def on_change(self, callback: Callable[[], None]) -> None:
        """`callback` is called when models have been loaded, replaced or unloaded."""
        self._lifecycle.after_commit.append(callback)

    def graphs(self) -> dict[str, ModelSpec]:
        """Graphs of any dialect that are meant to serve, whether or not their steps let them."""
        return self._lifecycle.graphs()

    def definition_of(self, name: str) -> Definition | None:
        """The definition of one of `graphs`, if it is from a manifest."""
        spec = self._lifecycle.spec_of(name)
        return spec.definition if spec else None

    async def load(self) -> None:
        """Start-up. A model that fails is marked so in the catalog, and the others still load."""
        await open_gpus(self._runtime, self._options.gpus)
        options, poller = self._options.repository, None
        if options.control_mode is ControlMode.POLL and options.poll_s:
            first = await off_loop(scan, self._stores)
            poller = Poller(self._stores, self._lifecycle, self._loader, options.poll_s, first)
            listing = first.listing
        else:
            listing = await off_loop(self._stores.listing)
        names = self._startup_names(listing)
        self._loader.requested.update(names)
        for name in names:
            self._lifecycle.begin(name)
        load = await self._loader.read(names, listing)
        await load.run()
        if poller:
            poller.schedule_retries(names, load.failures)
            self._spawn(poller.run(self._spawn))

    def with_open_sequences(self) -> list[Model]:
        """The models and graphs whose clients have more of a sequence to send."""
        return [
            one.model
            for one in self._lifecycle.loaded()
            if one.model.is_stateful
            and one.model.backlog
            and not one.config.sequence_batching.iterative_sequence
        ]

    async def wait_for_sequences(self) -> None:
        while models := self.with_open_sequences():
            await self._runtime.drained(models[0], counts_calls=False)

    async def wait_drained(self, model: Model) -> None:
        """Waits until the model has no open call and no backlog."""
        await self._runtime.drained(model)

    def send_batches(self) -> None:
        """At shutdown, the rows in a pipeline's batch must not wait for more."""
        for one in self._lifecycle.loaded():
            if isinstance(one.model, GraphScheduler):
                one.model.retire()
        self._runtime.engine.run_pass()

    def abandon_sequences(self) -> None:
        """At shutdown, a request must not wait for the slot of a sequence that cannot go on."""
        for one in self._lifecycle.loaded():
            one.model.abandon_all()
        self._runtime.engine.run_pass()

    async def unload(self) -> None:
        """Shutdown. Requests that have begun are answered first."""
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._finish_feeding()
        self._lifecycle.unload_all()
        entries = self._lifecycle.entries.values()
        await asyncio.gather(*(task for entry in entries for task in entry.draining.values()))
        self._stores.scratch.close()

    async def index(self) -> list[Row]:
        try:
            listing = await off_loop(self._stores.listing)
        except ConfigError as error:
            log.warning("the index lists only the models that the server knows: %s", error)
            listing = {}
        return list(index_rows(self._lifecycle, listing))

    def known_rows(self) -> list[Row]:
        """The index without the models that are only in a store, so that no store is read."""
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
        task = self._spawn(self._loader.load_model(name, config or None, files, folder))
        await asyncio.wait([task])
        if task.cancelled():
            raise stopping
        task.result()

    async def unload_model(self, name: str, dependents: bool = False) -> None:
        """Stop serving a model, and with `dependents` the steps that only it needed. Raises Error.

        It does not wait for the model's open requests, one of which may be the caller.
        """
        self.require_control()
        await self._loader.unload_model(name, dependents)

    async def wait_unloaded(self, name: str) -> None:
        """Wait until the versions of `name` that are no longer serving have stopped."""
        if (entry := self._lifecycle.entries.get(name)) and entry.draining:
            await asyncio.wait(entry.draining.values())

    def require_control(self) -> None:
        if (mode := self._options.repository.control_mode) is not ControlMode.EXPLICIT:
            raise Error(
                Code.UNAVAILABLE,
                "explicit model load / unload is not allowed with --model-control-mode="
                f"{mode.value}; it needs --model-control-mode=explicit",
            )

    async def _finish_feeding(self) -> None:
        """Feeders call their pipelines by name, so those must serve until no more can be fed."""
        feeders = self.feeders.schedulers
        while feeders:
            models = (*feeders, *(one.model for one in self._lifecycle.loaded()))
            if not (busy := [model for model in models if model.backlog]):
                return
            await self._runtime.drained(busy[0], counts_calls=False)

    def _startup_names(self, listing: Listing) -> list[str]:
        options = self._options.repository
        if missing := [name for name in options.fused_steps if name not in listing]:
            log.warning("--fuse-steps names %s, which the repository lacks", missing)
        if options.control_mode is ControlMode.NONE:
            return [*listing, *missing]  # those can never be added, so they fail
        if options.control_mode is ControlMode.POLL:
            return list(listing)
        unreadable = unreadable_in(listing)
        names = list(options.startup_models)
        if names == ["*"]:
            names = [name for name in listing if name not in unreadable]
        if options.graph_json:
            names.append(GRAPH_JSON_NAME)
        if self._options.exits_on_error:
            names += unreadable
        else:  # no load request could clear its failure, so the server would never be ready
            for reason in unreadable.values():
                log.error("%s", reason)
        return names

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = spawn(work, self._tasks)
        task.add_done_callback(self._on_task_end)
        return task

    def _on_task_end(self, task: asyncio.Task[None]) -> None:
        self._stores.scratch.tidy()
        if not task.cancelled() and not isinstance(error := task.exception(), Error | None):
            log.error("a change to the models failed", exc_info=error)
