"""Allocates and reads the custom metrics that models define.

Their values are in shared memory, whose layout `pyruntime.ipc.shared_counters` describes.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

from pyruntime.ipc.control import CallError
from pyruntime.ipc.shared_counters import (
    BASE,
    CELL_COUNT,
    COUNTS,
    EPOCH,
    HEAD_CELLS,
    LOG_LEVEL,
    TOTAL,
)

Labels = tuple[tuple[str, str], ...]

_RESERVED_NAMES = re.compile(r"pyruntime_|nv_(inference|cache|cpu|gpu|energy|pinned|model_load)_")


@dataclass
class Series:
    head: int  # this, `shares` and `retired` are offsets in the shared cells
    bounds: list[float]  # of a histogram's buckets, with infinity last; otherwise empty
    shares: set[int] = field(default_factory=set)
    retired: int = 0  # the server's own share, which keeps the totals of released shares


@dataclass
class Family:
    name: str
    description: str
    kind: str  # "counter", "gauge" or "histogram"
    series: dict[Labels, Series] = field(default_factory=dict)
    handles: int = 0

    @property
    def sample_names(self) -> set[str]:
        endings = ("_bucket", "_sum", "_count") if self.kind == "histogram" else ()
        return {self.name + ending for ending in ("", *endings)}


@dataclass
class FamilyHandle:
    """One `MetricFamily` object in one worker."""

    family: Family
    shares: dict[int, Labels] = field(default_factory=dict)


class ModelMetrics:
    def __init__(self, cells: memoryview[float]) -> None:
        self.families: dict[str, Family] = {}
        self._cells = cells
        self._unused = LOG_LEVEL + 1
        self._freed: defaultdict[int, list[int]] = defaultdict(list)  # by size

    def open_family(self, name: str, description: str, kind: str) -> FamilyHandle:
        wanted = Family(name, description, kind)
        if _RESERVED_NAMES.match(name):
            raise CallError(f"names that start like {name!r} are the server's; use another prefix")
        for other in self.families.values():
            is_same = (other.name, other.kind) == (name, kind)
            if other.sample_names & wanted.sample_names and not is_same:
                raise CallError(f"the {kind} {name!r} clashes with the {other.kind} {other.name!r}")
        family = self.families.setdefault(name, wanted)
        family.handles += 1
        return FamilyHandle(family)

    def add_share(
        self, handle: FamilyHandle, labels: Labels, bounds: list[float]
    ) -> tuple[Series, int]:
        """A new share of the series with these labels. A series keeps its first bounds."""
        series = handle.family.series.get(labels)
        size = COUNTS + len(series.bounds if series else bounds)
        if self._unused + HEAD_CELLS + 2 * size > CELL_COUNT:
            raise CallError(f"models' metrics already hold {CELL_COUNT} numbers, the limit")
        if series is None:
            series = Series(self._allocate(HEAD_CELLS), bounds, retired=self._allocate(size))
            handle.family.series[labels] = series
        share = self._allocate(size)
        series.shares.add(share)
        handle.shares[share] = labels
        return series, share

    def release(self, handle: FamilyHandle) -> None:
        """A series goes with its last share. Until then it keeps what every share has added."""
        family, cells = handle.family, self._cells
        for share, labels in handle.shares.items():
            series = family.series[labels]
            size = COUNTS + len(series.bounds)
            epoch = cells[series.head + EPOCH]
            for offset in range(TOTAL, size):
                cells[series.retired + offset] = self._sum((share, series.retired), epoch, offset)
            cells[series.retired + EPOCH] = epoch
            series.shares.remove(share)
            self._freed[size].append(share)
            if not series.shares:
                self._freed[size].append(series.retired)
                self._freed[HEAD_CELLS].append(series.head)
                del family.series[labels]
        family.handles -= 1
        if not family.handles:
            del self.families[family.name]

    def read(self, series: Series) -> tuple[float, list[float]]:
        """The value or sum, and how many observations fell in each bucket."""
        shares = (*series.shares, series.retired)
        epoch = self._cells[series.head + EPOCH]
        total = self._cells[series.head + BASE] + self._sum(shares, epoch, TOTAL)
        buckets = range(COUNTS, COUNTS + len(series.bounds))
        return total, [self._sum(shares, epoch, offset) for offset in buckets]

    def _sum(self, shares: tuple[int, ...], epoch: float, offset: int) -> float:
        cells = self._cells
        return sum((cells[at + offset] for at in shares if cells[at + EPOCH] == epoch), 0.0)

    def _allocate(self, size: int) -> int:
        if self._freed[size]:
            start = self._freed[size].pop()
        else:
            start, self._unused = self._unused, self._unused + size
        for cell in range(start, start + size):
            self._cells[cell] = 0.0
        return start
