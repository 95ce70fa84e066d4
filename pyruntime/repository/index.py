"""The repository's index, in the protocol's form and with Triton's states and reasons."""

from __future__ import annotations

from collections.abc import Iterator

from pyruntime.repository.catalog import State
from pyruntime.repository.lifecycle import UNLOADED, ModelLifecycle
from pyruntime.repository.sources.manifests.graph_source import unreadable_in
from pyruntime.repository.sources.stores import DUPLICATE, Listing

Row = dict[str, str]


def index_rows(lifecycle: ModelLifecycle, listing: Listing) -> Iterator[Row]:
    retiring = {(one.draft.name, one.version.model.version) for one in lifecycle.retiring}
    unreadable = unreadable_in(listing)
    for name in sorted({*listing, *lifecycle.catalog, *(name for name, _ in retiring)}):
        if len(listing.get(name, ())) > 1 and name not in lifecycle.served:
            yield _row(name, None, State.UNAVAILABLE, DUPLICATE)
        elif name in unreadable:
            yield _row(name, None, State.UNAVAILABLE, unreadable[name])
        else:
            yield from list(_model_rows(lifecycle, name, retiring)) or [{"name": name}]


def _model_rows(
    lifecycle: ModelLifecycle, name: str, retiring: set[tuple[str, int]]
) -> Iterator[Row]:
    entry = lifecycle.catalog.get(name)
    serving = lifecycle.served.get(name, {})
    absent = lifecycle.absent.get(name, {})
    if entry and not serving and entry.reason not in absent.values():
        yield _row(name, None, entry.state, entry.reason)
        return
    for number in sorted({*serving, *absent}):
        if number in serving and serving[number].version.model.is_ready:
            yield _row(name, number, State.READY)
        elif number in serving:
            yield _row(name, number, State.UNAVAILABLE, "a worker that it needs is down")
        elif absent[number] == UNLOADED and (name, number) in retiring:
            yield _row(name, number, State.UNLOADING)
        else:
            yield _row(name, number, State.UNAVAILABLE, absent[number])


def _row(name: str, version: int | None, state: State, reason: str = "") -> Row:
    row = {"name": name} if version is None else {"name": name, "version": str(version)}
    return row | {"state": state.value} | ({"reason": reason} if reason else {})
