"""Reads the models that a start-up, poll or load request names, and runs a transaction on them."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NoReturn

from pyruntime._core import Code, Error
from pyruntime.common.tasks import all_or_none, off_loop
from pyruntime.config.errors import ConfigError, as_utf8, choices
from pyruntime.options import ControlMode, RepositoryOptions
from pyruntime.repository.lifecycle import ModelLifecycle
from pyruntime.repository.load_transaction import LoadTransaction
from pyruntime.repository.model_locks import ModelLocks
from pyruntime.repository.model_spec import ModelSpec, SpecReader
from pyruntime.repository.sources import overrides
from pyruntime.repository.sources.manifests.graph_source import definitions_in, unreadable_in
from pyruntime.repository.sources.model_source import LocalFolder
from pyruntime.repository.sources.stores import Listing, LocalStore, Stores
from pyruntime.repository.version_loader import VersionLoader
from pyruntime.supervisor.runtime import Runtime

log = logging.getLogger("pyruntime")

_MOST_READS_AT_ONCE = 8


class Loader:
    def __init__(
        self,
        runtime: Runtime,
        options: RepositoryOptions,
        stores: Stores,
        lifecycle: ModelLifecycle,
    ) -> None:
        self.requested: set[str] = set()  # as opposed to loaded only as a graph's step
        self._options = options
        self._stores = stores
        self._lifecycle = lifecycle
        self._locks = ModelLocks()
        self._reader = SpecReader(options, stores.scratch)
        self._version_loader = VersionLoader(runtime, options, stores.scratch)

    async def read(
        self, names: Iterable[str], listing: Listing, root: ModelSpec | None = None
    ) -> LoadTransaction:
        """A transaction, yet to be run, that loads `names`, and in explicit mode their steps.

        If `names` are the steps of `root`, it loads that too.
        """
        self._lifecycle.builder.listed = definitions_in(listing)
        load = LoadTransaction(self._options, self._lifecycle, self._locks, self._version_loader)
        if root:
            load.specs[root.name] = root
        seen = set(load.specs)
        reads = asyncio.Semaphore(_MOST_READS_AT_ONCE)

        async def read(name: str, is_step: bool) -> None:
            loaded = self._lifecycle.spec_of(name)
            if name in seen or (is_step and loaded and loaded.is_overridden):
                return
            if name not in listing:
                if not is_step:
                    load.fail(name, _not_in(listing, name))
                return
            seen.add(name)
            try:
                async with reads:
                    spec = await off_loop(self._reader.read, name, listing[name])
                spec.refuse_errors()
            except ConfigError as error:
                load.fail(name, str(error))
                return
            load.specs[name] = spec
            if self._options.control_mode is ControlMode.EXPLICIT:
                await all_or_none(read(step, True) for step in spec.steps)

        await all_or_none(read(name, root is not None) for name in names)
        return load

    async def load_model(
        self,
        name: str,
        config: str | None,
        files: Mapping[str, bytes] | None,
        folder: Path | str | None,
    ) -> None:
        """See `Repository.load_model`."""
        try:
            if folder is None:
                overrides.check_name(name)
            listing = await off_loop(self._stores.listing)
            spec = await self._read_requested(name, listing, config, files, folder)
            spec.refuse_errors()
        except ConfigError as error:
            _refuse_load(name, str(error))
        except OSError as error:  # clients match on Triton's text
            reason = f"failed to poll from model repository: {error.strerror}"
            is_clients = files and error.errno in overrides.BAD_NAME_ERRORS
            _refuse_load(name, reason, Code.INVALID_ARGUMENT if is_clients else Code.INTERNAL)
        self.requested.add(name)
        load = await self.read(spec.steps, listing, root=spec)
        own = {*load.specs, *load.failures}
        await load.run()
        if (broken := load.broken_graphs) and broken.isdisjoint(load.specs):
            # Their files may have been edited to fit. Then no order of single loads would work.
            again = await self.read([*spec.steps, *broken], listing, root=spec)
            specs = again.specs
            if all(one in specs and self._lifecycle.differs(one, specs[one]) for one in broken):
                load = again
                await load.run()
        if load.failures:
            others = [
                f"{'its step ' if one in own else ''}'{one}': {why}"
                for one, why in load.failures.items()
                if one != name and why != load.failures.get(name)
            ]
            _refuse_load(name, "\n".join(others) or load.failures[name])

    async def unload_model(self, name: str, dependents: bool) -> None:
        """See `Repository.unload_model`."""
        async with self._locks.hold(name):
            self.requested.discard(name)
            graphs, names = self._lifecycle.graphs(), [name]
            for one in names if dependents else ():
                for step in graphs[one].steps if one in graphs else ():
                    callers = {caller for caller in graphs if step in graphs[caller].steps}
                    if callers <= set(names) and step not in self.requested and step not in names:
                        names.append(step)
            self.log_unloading(names)
            self._lifecycle.commit(dict.fromkeys(names))

    def log_unloading(self, names: Iterable[str]) -> None:
        for name in filter(self._lifecycle.is_serving, names):
            log.info("unloading %r", name)

    async def _read_requested(
        self,
        name: str,
        listing: Listing,
        config: str | None,
        files: Mapping[str, bytes] | None,
        folder: Path | str | None,
    ) -> ModelSpec:
        """If it is an ensemble in `folder`, the models beside it are added to `listing`."""
        if files:
            if not self._options.allows_upload:
                raise ConfigError(f"loading a model's files needs {overrides.UPLOAD_FLAG}")
            if config is None:
                raise ConfigError("a model's files must come with the parameter 'config'")
            return await off_loop(self._reader.read_upload, name, config, files)
        if folder is None:
            if name not in listing:
                raise ConfigError(_not_in(listing, name))
            return await off_loop(self._reader.read, name, listing[name], config)
        spec = await off_loop(
            self._reader.read, name, [LocalFolder(Path(folder).absolute())], config
        )
        spec.is_overridden = True
        if spec.is_ensemble:
            listing |= await self._models_beside(spec)
        return spec

    async def _models_beside(self, spec: ModelSpec) -> Listing:
        sources = await off_loop(LocalStore(spec.files.folder.parent).models)
        for name, source in sources.items():
            other = self._lifecycle.spec_of(name)
            if other and name != spec.name and other.files.label != source.label:
                raise ConfigError(
                    f"{source.label}: another model named {name!r} is loaded, from "
                    f"{other.files.label}; give one of them another name"
                )
        return {name: [source] for name, source in sources.items()}


def _not_in(listing: Listing, name: str) -> str:
    hint = choices(name, listing) if listing else "it has no models"
    missing = f"there is no such model in the repository; {hint}"
    return "\n".join([missing, *unreadable_in(listing).values()])


def _refuse_load(name: str, reason: str, code: Code = Code.INVALID_ARGUMENT) -> NoReturn:
    reason = as_utf8(reason)
    log.error("failed to load %r: %s", name[:300], reason)
    raise Error(code, f"failed to load {name[:300]!r}: {reason}") from None
