"""--model-control-mode=poll: reloads the models whose files have changed, and retries failures.

A model is reloaded only once its files have stopped changing.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyruntime.common.tasks import off_loop
from pyruntime.config.errors import ConfigError
from pyruntime.repository.lifecycle import ModelLifecycle
from pyruntime.repository.loader import LoadTransaction
from pyruntime.repository.model_spec import ModelSpec
from pyruntime.repository.sources.model_source import Stamps
from pyruntime.repository.sources.stores import Listing, Stores

log = logging.getLogger("pyruntime")

_LONGEST_QUIET_S = 2  # how long changed files must stay as they are, unless the interval is shorter
_LONGEST_RETRY_S = 600  # the longest pause before a failed load is tried again


class Scan(NamedTuple):
    listing: Listing
    stamps: dict[str, list[Stamps] | None]  # of each of a model's sources; None if unreadable


@dataclass(eq=False)
class Poller:
    _stores: Stores
    _lifecycle: ModelLifecycle
    _new_load: Callable[[], LoadTransaction]
    _interval_s: int

    def __post_init__(self) -> None:
        self._acted_on: dict[str, list[Stamps] | None] = {}
        self._retries: dict[str, tuple[float, float]] = {}  # the last pause, and when it ends
        self._updating: set[str] = set()
        # Changes that were not switched to, with their specs if readable. A later one may fix them.
        self._unapplied: dict[str, ModelSpec | None] = {}

    async def first_listing(self) -> Listing:
        """Later polls look for changes since this one. Raises ConfigError."""
        listing, self._acted_on = await off_loop(self._scan)
        return listing

    def schedule_retries(self, tried: Iterable[str], failed: Collection[str]) -> None:
        """Any failure may be temporary, so each is tried again, after a growing pause."""
        for name in tried:
            last, _ = self._retries.pop(name, (0, 0))
            if name in failed:
                pause = min(max(2 * last, self._interval_s), _LONGEST_RETRY_S)
                self._retries[name] = pause, time.monotonic() + pause

    async def run(self, spawn: Callable[[Coroutine[Any, Any, None]], object]) -> None:
        """`spawn` runs each update in the background, so that a slow load delays no other."""
        last_error = ""
        while True:
            await asyncio.sleep(self._interval_s)
            try:
                listing, changed = await self._poll()
            except (ConfigError, OSError) as error:
                if str(error) != last_error:
                    log.error("the models stay as they are, since a poll failed: %s", error)
                last_error = str(error)
                continue
            last_error = ""
            if changed:
                # Earlier changes that must switch together with these are tried again.
                specs = {name: spec for name, spec in self._unapplied.items() if spec}
                waiting = self._unapplied.keys() - self._updating
                groups = self._lifecycle.groups(changed | waiting, specs)
                changed = changed.union(*(group for group in groups if group & changed))
                self._updating |= changed
                spawn(self._update(listing, changed))

    async def _poll(self) -> tuple[Listing, set[str]]:
        """Also returns the models that have changed or gone, and can be updated now."""
        before = await off_loop(self._scan)
        if not self._changed(before):
            return before.listing, set()
        await asyncio.sleep(min(self._interval_s, _LONGEST_QUIET_S))
        now = await off_loop(self._scan)
        changed = self._changed(now)
        ready = await off_loop(lambda: {one for one in changed if self._is_saved(one, before, now)})
        for group in self._lifecycle.groups(changed, {}):
            if (whole := group & ready) and (unfinished := group - ready):
                log.info("%s must wait for the files of %s", sorted(whole), sorted(unfinished))
                ready -= whole
        for name in ready:
            if now.stamps.get(name) != self._acted_on.get(name):
                self._retries.pop(name, None)
            if name in now.stamps:
                self._acted_on[name] = now.stamps[name]
            else:
                del self._acted_on[name]
        return now.listing, ready

    def _scan(self) -> Scan:
        found = Scan(self._stores.listing(), {})
        for name, sources in found.listing.items():
            try:
                found.stamps[name] = [source.stamps() for source in sources]
            except OSError:
                found.stamps[name] = None
        return found

    def _changed(self, now: Scan) -> set[str]:
        """Leaves out those that are still being updated."""
        gone = self._acted_on.keys() - now.stamps.keys()
        due = {name for name, (_, end) in self._retries.items() if end <= time.monotonic()}
        edited = {
            name
            for name, stamps in now.stamps.items()
            if stamps is not None and (name in due or stamps != self._acted_on.get(name))
        }
        return (gone | edited) - self._updating

    def _is_saved(self, name: str, before: Scan, now: Scan) -> bool:
        """Whether the model's files are no longer being written. Blocks."""
        if before.stamps.get(name, ()) != now.stamps.get(name, ()):
            return False
        old = (self._acted_on.get(name) or [{}])[0]
        sources = now.listing.get(name, ())
        for source, stamps in zip(sources, now.stamps.get(name) or (), strict=True):
            if source.is_writing(path for path in stamps if stamps[path] != old.get(path)):
                log.info("%r is not loaded yet: one of its files is open for writing", name)
                return False
        return True

    async def _update(self, listing: Listing, changed: set[str]) -> None:
        catalog = self._lifecycle.catalog
        try:
            logged = {name: entry.reason for name, entry in catalog.items()}
            removed = changed - listing.keys()
            self._lifecycle.log_unloading(removed)
            load = await self._new_load().read(sorted(changed - removed), listing)
            await load.run(removed)
            for name in changed:
                self._unapplied.pop(name, None)
                if name in load.held_back or name in load.failures:
                    self._unapplied[name] = load.specs.get(name)
                entry = catalog.get(name)
                if entry and entry.reason not in ("", logged.get(name)):
                    log.error("failed to load %r: %s", name, entry.reason)
            self.schedule_retries(changed, load.failures.keys() - load.blamed)
        finally:
            self._updating -= changed
