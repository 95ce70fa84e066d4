"""The server's interface to its models: start-up, load and unload requests, shutdown."""

import asyncio
import logging
from collections.abc import Coroutine, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from pyruntime._core import Code, Error, GraphScheduler, Model
from pyruntime.common.tasks import cancel_all, off_loop, spawn
from pyruntime.config.errors import ConfigError, as_utf8
from pyruntime.graphs.definition import Definition
from pyruntime.options.fields import GRAPH_JSON_NAME, ControlMode, Options
from pyruntime.repository.catalog import Row, index_rows
from pyruntime.repository.lifecycle import ModelLifecycle
from pyruntime.repository.loader import LoadTransaction, ModelLocks, not_listed
from pyruntime.repository.model_spec import ModelSpec, SpecReader
from pyruntime.repository.polling import Poller
from pyruntime.repository.sources import overrides
from pyruntime.repository.sources.manifests.graph_source import unreadable_in
from pyruntime.repository.sources.model_source import LocalFolder
from pyruntime.repository.sources.stores import Listing, Stores, models_in
from pyruntime.supervisor.gpus import open_gpus
from pyruntime.supervisor.runtime import Runtime

log = logging.getLogger("pyruntime")

Uploads = Mapping[str, bytes]


class Repository:
    def __init__(self, runtime: Runtime, options: Options, stores: Stores) -> None:
        runtime.model_control = self
        self._runtime = runtime
        self._options = options
        self._stores = stores
        self.lifecycle = ModelLifecycle(runtime, options.repository)
        self._locks = ModelLocks()
        self._reader = SpecReader(options.repository, stores.scratch)
        self._new_load = partial(LoadTransaction, self._reader, self.lifecycle, self._locks)
        self._requested: set[str] = set()  # as opposed to loaded only as a graph's step
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        self.catalog = self.lifecycle.catalog

    def definition_of(self, name: str) -> Definition | None:
        """None unless it is a graph from a manifest, and is meant to serve."""
        spec = self.lifecycle.spec_of(name)
        return spec.definition if spec else None

    async def load(self) -> None:
        """Start-up. A model that fails is marked so in the catalog, and the others still load."""
        await open_gpus(self._runtime, self._options.gpus)
        options, poller = self._options.repository, None
        if options.control_mode is ControlMode.POLL and options.poll_s:
            poller = Poller(self._stores, self.lifecycle, self._new_load, options.poll_s)
            listing = await poller.first_listing()
        else:
            listing = await off_loop(self._stores.listing)
        names = self._startup_names(listing)
        self._requested.update(names)
        for name in names:
            self.lifecycle.begin(name)
        load = await self._new_load().read(names, listing)
        await load.run()
        if poller:
            poller.schedule_retries(names, load.failures)
            self._spawn(poller.run(self._spawn))

    def with_open_sequences(self) -> list[Model]:
        """The models and graphs whose clients have more of a sequence to send."""
        return [
            one.model
            for one in self.lifecycle.loaded()
            if one.model.is_stateful
            and one.model.backlog
            and not one.config.sequence_batching.iterative_sequence
        ]

    async def wait_for_sequences(self) -> None:
        while models := self.with_open_sequences():
            await self._runtime.drained(models[0], counts_calls=False)

    def send_batches(self) -> None:
        """At shutdown, the rows in a pipeline's batch must not wait for more."""
        for one in self.lifecycle.loaded():
            if isinstance(one.model, GraphScheduler):
                one.model.retire()
        self._runtime.engine.run_pass()

    def abandon_sequences(self) -> None:
        """At shutdown, a request must not wait for the slot of a sequence that cannot go on."""
        for one in self.lifecycle.loaded():
            one.model.abandon_all()
        self._runtime.engine.run_pass()

    async def unload(self) -> None:
        """Shutdown. Requests that have begun are answered first."""
        self._is_closed = True
        await cancel_all(self._tasks)
        await self._finish_feeding()
        self.lifecycle.commit(dict.fromkeys([*self.catalog, *self.lifecycle.graphs()]))
        entries = self.lifecycle.entries.values()
        await asyncio.gather(*(task for entry in entries for task in entry.draining.values()))
        self._stores.scratch.close()

    async def index(self) -> list[Row]:
        try:
            listing = await off_loop(self._stores.listing)
        except ConfigError as error:
            log.warning("the index lists only the models that the server knows: %s", error)
            listing = {}
        return list(index_rows(self.lifecycle.entries, listing))

    async def load_model(
        self,
        name: str,
        config: str | None = None,
        files: Uploads | None = None,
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
        path = None if folder is None else Path(folder).absolute()
        task = self._spawn(self._load_model(name, config or None, files, path))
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
            self._requested.discard(name)
            graphs, names = self.lifecycle.graphs(), [name]
            for one in names if dependents else ():
                for step in graphs[one].steps if one in graphs else ():
                    callers = {caller for caller in graphs if step in graphs[caller].steps}
                    if callers <= set(names) and step not in self._requested and step not in names:
                        names.append(step)
            self.lifecycle.log_unloading(names)
            self.lifecycle.commit(dict.fromkeys(names))

    async def wait_unloaded(self, name: str) -> None:
        """Wait until the versions of `name` that are no longer serving have stopped."""
        if (entry := self.lifecycle.entries.get(name)) and entry.draining:
            await asyncio.wait(entry.draining.values())

    def require_control(self) -> None:
        if (mode := self._options.repository.control_mode) is not ControlMode.EXPLICIT:
            raise Error(
                Code.UNAVAILABLE,
                "explicit model load / unload is not allowed with --model-control-mode="
                f"{mode.value}; it needs --model-control-mode=explicit",
            )

    async def _load_model(
        self, name: str, config: str | None, files: Uploads | None, folder: Path | None
    ) -> None:
        try:
            spec, listing = await self._read_requested(name, config, files, folder)
            spec.refuse_errors()
        except ConfigError as error:
            _refuse_load(name, str(error))
        except OSError as error:  # clients match on Triton's text
            reason = f"failed to poll from model repository: {error.strerror}"
            is_clients = files and error.errno in overrides.BAD_NAME_ERRORS
            _refuse_load(name, reason, Code.INVALID_ARGUMENT if is_clients else Code.INTERNAL)
        self._requested.add(name)
        load = await self._new_load().read(spec.steps, listing, root=spec)
        own = {*load.specs, *load.failures}
        await load.run()
        if (broken := load.broken_graphs) and broken.isdisjoint(load.specs):
            # Their files may have been edited to fit. Then no order of single loads would work.
            again = await self._new_load().read([*spec.steps, *broken], listing, root=spec)
            specs = again.specs
            if all(one in specs and self.lifecycle.differs(one, specs[one]) for one in broken):
                load = again
                await load.run()
        if load.failures:
            others = [
                f"{'its step ' if one in own else ''}'{one}': {why}"
                for one, why in load.failures.items()
                if one != name and why != load.failures.get(name)
            ]
            _refuse_load(name, "\n".join(others) or load.failures[name])

    async def _read_requested(
        self, name: str, config: str | None, files: Uploads | None, folder: Path | None
    ) -> tuple[ModelSpec, Listing]:
        """Returns the spec, and a listing of where its steps may be, such as beside `folder`."""
        if folder is None:
            overrides.check_name(name)
        listing = await off_loop(self._stores.listing)
        if files:
            if not self._options.repository.allows_upload:
                raise ConfigError(f"loading a model's files needs {overrides.UPLOAD_FLAG}")
            if config is None:
                raise ConfigError("a model's files must come with the parameter 'config'")
            return await off_loop(self._reader.read_upload, name, config, files), listing
        if folder is None:
            if name not in listing:
                raise ConfigError(not_listed(listing, name))
            return await off_loop(self._reader.read, name, listing[name], config), listing
        spec = await off_loop(self._reader.read, name, [LocalFolder(folder)], config)
        spec.is_overridden = True
        if spec.is_ensemble:
            listing |= await self._models_beside(spec)
        return spec, listing

    async def _models_beside(self, spec: ModelSpec) -> Listing:
        sources = await off_loop(models_in, spec.files.folder.parent)
        for name, source in sources.items():
            other = self.lifecycle.spec_of(name)
            if other and name != spec.name and other.files.label != source.label:
                raise ConfigError(
                    f"{source.label}: another model named {name!r} is loaded, from "
                    f"{other.files.label}; give one of them another name"
                )
        return {name: [source] for name, source in sources.items()}

    async def _finish_feeding(self) -> None:
        """Feeders call their pipelines by name, so those must serve until no more can be fed."""
        feeders = self.lifecycle.feeders.schedulers
        while feeders:
            models = (*feeders, *(one.model for one in self.lifecycle.loaded()))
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


def _refuse_load(name: str, reason: str, code: Code = Code.INVALID_ARGUMENT) -> NoReturn:
    reason = as_utf8(reason)
    log.error("failed to load %r: %s", name[:300], reason)
    raise Error(code, f"failed to load {name[:300]!r}: {reason}") from None
