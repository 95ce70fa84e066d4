"""The rows of the repository index API, with Triton's states and reasons."""

from __future__ import annotations

from collections.abc import Iterator

from pyruntime.repository.catalog import Entry, State
from pyruntime.repository.lifecycle import ModelLifecycle
from pyruntime.repository.sources.manifests.graph_source import unreadable_in
from pyruntime.repository.sources.stores import DUPLICATE, Listing
from pyruntime.repository.version_state import VersionState

UNLOADED = "unloaded"  # Triton's reason, which clients match on

Row = dict[str, str]


def index_rows(lifecycle: ModelLifecycle, listing: Listing) -> Iterator[Row]:
    draining = (name for name, entry in lifecycle.entries.items() if entry.draining)
    unreadable = unreadable_in(listing)
    for name in sorted({*listing, *lifecycle.catalog, *draining}):
        entry = lifecycle.entries.get(name) or Entry(name)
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
