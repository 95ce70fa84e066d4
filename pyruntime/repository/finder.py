"""Finds and reads the drafts that one change to the models needs, off the loop."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from pyruntime.config.errors import ConfigError, choices
from pyruntime.options import ControlMode, RepositoryOptions
from pyruntime.repository.lifecycle import ModelLifecycle
from pyruntime.repository.model_spec import ModelSpec, Reader
from pyruntime.repository.sources import overrides
from pyruntime.repository.sources.manifests.graph_source import unreadable_in
from pyruntime.repository.sources.model_source import Folder, Scratch
from pyruntime.repository.sources.stores import Listing, LocalStore
from pyruntime.repository.tasks import all_or_none, off_loop

_MOST_READS_AT_ONCE = 8


class Finder:
    def __init__(
        self, options: RepositoryOptions, scratch: Scratch, lifecycle: ModelLifecycle
    ) -> None:
        self._options = options
        self._reader = Reader(options, scratch)
        self._lifecycle = lifecycle

    async def requested(
        self,
        name: str,
        listing: Listing,
        config: str | None,
        files: Mapping[str, bytes] | None,
        folder: Path | str | None,
    ) -> ModelSpec:
        """The model of a load request. Raises ConfigError and OSError.

        If it is an ensemble in `folder`, the models beside it are added to `listing`.
        """
        if files:
            if not self._options.allows_upload:
                raise ConfigError(f"loading a model's files needs {overrides.UPLOAD_FLAG}")
            if config is None:
                raise ConfigError("a model's files must come with the parameter 'config'")
            return await off_loop(partial(self._reader.read_upload, name, config, files))
        if folder is None:
            if name not in listing:
                raise ConfigError(_not_in(listing, name))
            return await off_loop(partial(self._reader.read, name, listing[name], config))
        place = Folder(Path(folder).absolute())
        draft = await off_loop(partial(self._reader.read, name, [place], config))
        draft.is_overridden = True
        if draft.is_ensemble:
            listing |= await self._neighbours(draft)
        return draft

    async def with_steps(
        self, names: Iterable[str], listing: Listing, root: ModelSpec | None
    ) -> tuple[dict[str, ModelSpec], dict[str, str]]:
        """The drafts of `names`, and in explicit mode of their steps; and those that failed.

        If `names` are the steps of `root`, it is among the drafts.
        """
        drafts = {root.name: root} if root else {}
        failures = {}
        seen = set(drafts)
        reads = asyncio.Semaphore(_MOST_READS_AT_ONCE)
        is_explicit = self._options.control_mode is ControlMode.EXPLICIT

        def fail(name: str, reason: str) -> None:
            failures[name] = reason
            self._lifecycle.fail(name, reason)

        async def read(name: str, is_step: bool) -> None:
            loaded = self._lifecycle.draft_of(name)
            if name in seen or (is_step and loaded and loaded.is_overridden):
                return
            if name not in listing:
                if not is_step:
                    fail(name, _not_in(listing, name))
                return
            seen.add(name)
            try:
                async with reads:
                    draft = await off_loop(partial(self._reader.read, name, listing[name]))
            except ConfigError as error:
                fail(name, str(error))
                return
            if draft.errors:
                fail(name, "\n".join(draft.errors))
                return
            drafts[name] = draft
            if is_explicit:
                await all_or_none(read(step, True) for step in draft.steps)

        await all_or_none(read(name, root is not None) for name in names)
        return drafts, failures

    async def _neighbours(self, draft: ModelSpec) -> Listing:
        """The models beside an ensemble that is outside the repositories."""
        places = await off_loop(LocalStore(draft.files.folder.parent).models)
        for name, place in places.items():
            other = self._lifecycle.draft_of(name)
            if other and name != draft.name and other.files.label != place.label:
                raise ConfigError(
                    f"{place.label}: another model named {name!r} is loaded, from "
                    f"{other.files.label}; give one of them another name"
                )
        return {name: [place] for name, place in places.items()}


def _not_in(listing: Listing, name: str) -> str:
    hint = choices(name, listing) if listing else "it has no models"
    missing = f"there is no such model in the repository; {hint}"
    return "\n".join([missing, *unreadable_in(listing).values()])
