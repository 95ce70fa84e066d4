"""The metrics that models define. Their numbers are on the board: see `worker.board`."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

from pyruntime.worker import shared_counters
from pyruntime.worker.control import CallError

Labels = tuple[tuple[str, str], ...]

_SERVERS_OWN = re.compile(r"pyruntime_|nv_(inference|cache|cpu|gpu|energy|pinned|model_load)_")


@dataclass
class Series:
    head: int
    bounds: list[float]  # of a histogram's buckets, with infinity last; otherwise empty
    shares: set[int] = field(default_factory=set)
    left: int = 0  # a share of the server's own, for what the shares that are gone had added


@dataclass
class Family:
    name: str
    description: str
    kind: str  # "counter", "gauge" or "histogram"
    series: dict[Labels, Series] = field(default_factory=dict)
    holders: int = 0

    @property
    def sample_names(self) -> set[str]:
        endings = ("_bucket", "_sum", "_count") if self.kind == "histogram" else ()
        return {self.name + ending for ending in ("", *endings)}


@dataclass
class Holding:
    """One `MetricFamily` object in one worker."""

    family: Family
    shares: dict[int, Labels] = field(default_factory=dict)


class ModelMetrics:
    def __init__(self, cells: memoryview[float]) -> None:
        self.families: dict[str, Family] = {}
        self._cells = cells
        self._unused = shared_counters.LOG_LEVEL + 1
        self._freed: defaultdict[int, list[int]] = defaultdict(list)  # by size

    def hold(self, name: str, description: str, kind: str) -> Holding:
        wanted = Family(name, description, kind)
        if _SERVERS_OWN.match(name):
            raise CallError(f"names that start like {name!r} are the server's; use another prefix")
        for other in self.families.values():
            is_same = (other.name, other.kind) == (name, kind)
            if other.sample_names & wanted.sample_names and not is_same:
                raise CallError(f"the {kind} {name!r} clashes with the {other.kind} {other.name!r}")
        family = self.families.setdefault(name, wanted)
        family.holders += 1
        return Holding(family)

    def join(self, holding: Holding, labels: Labels, bounds: list[float]) -> tuple[Series, int]:
        """A new share of the series with these labels. A series keeps its first bounds."""
        series = holding.family.series.get(labels)
        size = shared_counters.COUNTS + len(series.bounds if series else bounds)
        if self._unused + shared_counters.HEAD_CELLS + 2 * size > shared_counters.CELL_COUNT:
            raise CallError(
                f"models' metrics already hold {shared_counters.CELL_COUNT} numbers, the limit"
            )
        if series is None:
            series = Series(
                self._allocate(shared_counters.HEAD_CELLS), bounds, left=self._allocate(size)
            )
            holding.family.series[labels] = series
        share = self._allocate(size)
        series.shares.add(share)
        holding.shares[share] = labels
        return series, share

    def release(self, holding: Holding) -> None:
        """A series goes with its last share. Until then it keeps what every share has added."""
        family, cells = holding.family, self._cells
        for share, labels in holding.shares.items():
            series = family.series[labels]
            size = shared_counters.COUNTS + len(series.bounds)
            epoch = cells[series.head + shared_counters.EPOCH]
            for offset in range(shared_counters.TOTAL, size):
                cells[series.left + offset] = self._sum((share, series.left), epoch, offset)
            cells[series.left + shared_counters.EPOCH] = epoch
            series.shares.remove(share)
            self._freed[size].append(share)
            if not series.shares:
                self._freed[size].append(series.left)
                self._freed[shared_counters.HEAD_CELLS].append(series.head)
                del family.series[labels]
        family.holders -= 1
        if not family.holders:
            del self.families[family.name]

    def read(self, series: Series) -> tuple[float, list[float]]:
        """The value or sum, and how many observations fell in each bucket."""
        shares = (*series.shares, series.left)
        epoch = self._cells[series.head + shared_counters.EPOCH]
        total = self._cells[series.head + shared_counters.BASE] + self._sum(
            shares, epoch, shared_counters.TOTAL
        )
        buckets = range(shared_counters.COUNTS, shared_counters.COUNTS + len(series.bounds))
        return total, [self._sum(shares, epoch, offset) for offset in buckets]

    def _sum(self, shares: tuple[int, ...], epoch: float, offset: int) -> float:
        cells = self._cells
        return sum(
            (cells[at + offset] for at in shares if cells[at + shared_counters.EPOCH] == epoch), 0.0
        )

    def _allocate(self, size: int) -> int:
        if self._freed[size]:
            start = self._freed[size].pop()
        else:
            start, self._unused = self._unused, self._unused + size
        for cell in range(start, start + size):
            self._cells[cell] = 0.0
        return start
