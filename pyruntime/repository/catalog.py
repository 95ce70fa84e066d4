"""What the server knows about each model: its serving versions, and the state of every version.

`lifecycle` makes all changes. The service and metrics read the result, and `index_rows` lists it.
"""

import asyncio
import enum
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from pyruntime.graphs.steps import Models
from pyruntime.repository.loaded_version import LoadedVersion, Versions
from pyruntime.repository.sources.manifests.graph_source import unreadable_in
from pyruntime.repository.sources.stores import DUPLICATE, Listing
from pyruntime.repository.version_state import Event, StateMachine, VersionState

UNLOADED = "unloaded"  # Triton's reason, which clients match on

Row = dict[str, str]


class State(enum.Enum):
    """A state as Triton's protocol names it."""

    LOADING = "LOADING"
    READY = "READY"
    UNLOADING = "UNLOADING"  # only in the index
    UNAVAILABLE = "UNAVAILABLE"


class Entry:
    """One model's serving and draining versions, and their states."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.versions: Versions = {}  # those that are serving
        self.draining: dict[LoadedVersion, asyncio.Task[None]] = {}  # each task stops one
        self.machines: defaultdict[int, StateMachine] = defaultdict(StateMachine)
        self.latest_load = StateMachine()

    @property
    def state(self) -> State:
        if self.versions:
            return State.READY
        is_loading = self.latest_load.state is VersionState.LOADING
        return State.LOADING if is_loading else State.UNAVAILABLE

    @property
    def reason(self) -> str:
        """Why it is unavailable."""
        return "" if self.versions else self.latest_load.reason

    @property
    def refused_reload(self) -> str:
        """Why it still serves what it did before, until a later load succeeds."""
        return self.latest_load.reason if self.versions else ""

    def numbers_in(self, state: VersionState) -> list[int]:
        return sorted(number for number, one in self.machines.items() if one.state is state)

    def fail(self, reason: str, numbers: Iterable[int]) -> None:
        self._clear_failures()
        for machine in (self.latest_load, *(self.machines[number] for number in numbers)):
            machine.handle(Event.FAIL, reason)

    def switch(self, versions: Versions, selected: Collection[int]) -> list[LoadedVersion]:
        """Those of `versions` that are not `selected` are pinned. Returns those that must stop."""
        old, self.versions = self.versions, versions
        self._clear_failures()
        if not (old and versions):  # rebuilding a serving graph does not undo a refused reload
            self.latest_load.handle(Event.CLEAR)
        for number in old.keys() - versions.keys():
            self.machines[number].handle(Event.WITHDRAW)
        for number in versions:
            self.machines[number].handle(Event.SERVE if number in selected else Event.PIN)
        return [one for number, one in old.items() if versions.get(number) is not one]

    def on_stop(self, stopped: LoadedVersion) -> None:
        del self.draining[stopped]
        if all(one.model.version != stopped.model.version for one in self.draining):
            self.machines[stopped.model.version].handle(Event.STOP)

    def _clear_failures(self) -> None:
        for machine in self.machines.values():
            machine.handle(Event.CLEAR)


# The models that are meant to be serving, by name. One that was unloaded is not among them.
Catalog = dict[str, Entry]


def serving_configs(catalog: Catalog) -> Models:
    return {
        name: {number: one.config for number, one in entry.versions.items()}
        for name, entry in catalog.items()
        if entry.versions
    }


def index_rows(entries: Mapping[str, Entry], listing: Listing) -> Iterator[Row]:
    """The repository index API's rows. `entries` include the models that have been unloaded."""
    known = (
        name
        for name, entry in entries.items()
        if entry.versions or entry.draining or entry.latest_load.state is not VersionState.ABSENT
    )
    unreadable = unreadable_in(listing)
    for name in sorted({*listing, *known}):
        entry = entries.get(name) or Entry(name)
        if len(listing.get(name, ())) > 1 and not entry.versions:
            yield _row(name, None, State.UNAVAILABLE, DUPLICATE)
        elif name in unreadable:
            yield _row(name, None, State.UNAVAILABLE, unreadable[name])
        elif entry.state is State.LOADING or (
            entry.reason and not entry.numbers_in(VersionState.FAILED)
        ):
            yield _row(name, None, entry.state, entry.reason)
        else:
            yield from list(_version_rows(entry)) or [{"name": name}]


def _version_rows(entry: Entry) -> Iterator[Row]:
    for number, machine in sorted(entry.machines.items()):
        match machine.state:
            case VersionState.READY | VersionState.PINNED if entry.versions[number].model.is_ready:
                yield _row(entry.name, number, State.READY)
            case VersionState.READY | VersionState.PINNED:
                yield _row(entry.name, number, State.UNAVAILABLE, "a worker that it needs is down")
            case VersionState.UNLOADING:
                yield _row(entry.name, number, State.UNLOADING)
            case VersionState.UNLOADED | VersionState.FAILED:
                yield _row(entry.name, number, State.UNAVAILABLE, machine.reason or UNLOADED)


def _row(name: str, version: int | None, state: State, reason: str = "") -> Row:
    row = {"name": name} if version is None else {"name": name, "version": str(version)}
    return row | {"state": state.value} | ({"reason": reason} if reason else {})
