"""Finds the models whose files have changed, and have stopped changing, or that failed to load."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterable, Set
from dataclasses import dataclass

from pyruntime.config.errors import ConfigError
from pyruntime.repository.sources.model_source import Stamps
from pyruntime.repository.sources.stores import Listing, Stores
from pyruntime.repository.tasks import off_loop

log = logging.getLogger("pyruntime")

_LONGEST_QUIET_S = 2  # how long a changed model must stay as it is, if the interval is no shorter
_LONGEST_RETRY_S = 600  # likewise, the pause before a load that failed is tried again

Groups = Callable[[Set[str]], list[set[str]]]  # of the models that must change together


@dataclass(frozen=True)
class Look:
    listing: Listing
    stamps: dict[str, list[Stamps] | None]  # of each of a model's places; None if unreadable


def look_at(stores: Stores) -> Look:
    look = Look(stores.listing(), {})
    for name, places in look.listing.items():
        try:
            look.stamps[name] = [place.stamps() for place in places]
        except OSError:
            look.stamps[name] = None
    return look


class Poller:
    def __init__(self, stores: Stores, interval_s: int, first: Look, groups: Groups) -> None:
        self._stores = stores
        self._interval_s = interval_s
        self._acted_on = dict(first.stamps)
        self._groups = groups
        self._retries: dict[str, tuple[float, float]] = {}  # the last pause, and when it ends
        self._complaint = ""

    def note_outcome(self, tried: Iterable[str], failed: Collection[str]) -> None:
        """Nothing tells whether a failure will pass, so each is tried again, ever more rarely."""
        for name in tried:
            last, _ = self._retries.pop(name, (0, 0))
            if name in failed:
                pause = min(max(2 * last, self._interval_s), _LONGEST_RETRY_S)
                self._retries[name] = pause, time.monotonic() + pause

    async def run(self, busy: Collection[str], act: Callable[[Listing, set[str]], None]) -> None:
        """Calls `act` with the models that have changed or gone, leaving the `busy` for later."""
        while True:
            await asyncio.sleep(self._interval_s)
            try:
                await self._poll(busy, act)
                self._complaint = ""
            except (ConfigError, OSError) as error:
                if str(error) != self._complaint:
                    log.error("the models stay as they are, since a poll failed: %s", error)
                self._complaint = str(error)

    async def _poll(self, busy: Collection[str], act: Callable[[Listing, set[str]], None]) -> None:
        before = await off_loop(lambda: look_at(self._stores))
        if not self._changed(before).difference(busy):
            return
        await asyncio.sleep(min(self._interval_s, _LONGEST_QUIET_S))
        look = await off_loop(lambda: look_at(self._stores))
        changed = self._changed(look).difference(busy)
        ready = await off_loop(
            lambda: {name for name in changed if self._is_whole(name, before, look)}
        )
        for group in self._groups(changed):
            if (whole := group & ready) and (unfinished := group - ready):
                log.info("%s must wait for the files of %s", sorted(whole), sorted(unfinished))
                ready -= whole
        for name in ready:
            if look.stamps.get(name) != self._acted_on.get(name):
                self._retries.pop(name, None)
            if name in look.stamps:
                self._acted_on[name] = look.stamps[name]
            else:
                del self._acted_on[name]
        if ready:
            act(look.listing, ready)

    def _changed(self, look: Look) -> set[str]:
        gone = self._acted_on.keys() - look.stamps.keys()
        due = {name for name, (_, end) in self._retries.items() if end <= time.monotonic()}
        return gone | {
            name
            for name, stamps in look.stamps.items()
            if stamps is not None and (name in due or stamps != self._acted_on.get(name))
        }

    def _is_whole(self, name: str, before: Look, look: Look) -> bool:
        if before.stamps.get(name, ()) != look.stamps.get(name, ()):
            return False
        old = (self._acted_on.get(name) or [{}])[0]
        for place, stamps in zip(
            look.listing.get(name, ()), look.stamps.get(name) or (), strict=True
        ):
            if place.is_writing(path for path in stamps if stamps[path] != old.get(path)):
                log.info("%r is not loaded yet: one of its files is open for writing", name)
                return False
        return True
