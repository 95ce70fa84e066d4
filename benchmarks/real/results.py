"""The measured cells, saved as they come, and the tables that are made of them."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from report import TIMES, Figure, Table

from real.contenders import BATCHING
from real.pipelines import MEASURED

LATENCY, SATURATED, POISSON, MIXED = "latency", "saturated", "poisson", "mixed"
FLOOR, OURS = "floor", "pyruntime"
_ROWS = {LATENCY: "one at a time", SATURATED: "saturated", POISSON: "within the p99 target"}
_LEAST_SHARE = 0.95
_SLOW_S, _MOST_OVERHEAD_S = 3e-3, 150e-6  # below the first, the target is the second
_LEAST_LEADS = {LATENCY: 1.0, SATURATED: 1.2}
_MOST_SLOWDOWN = 3.0


@dataclass(frozen=True)
class Cell:
    pipeline: str
    mode: str
    server: str
    setting: str
    value: float = 0  # seconds, or requests a second
    base: float = 0  # the floor's beside it, or for mixed, its own without bulk
    error: str = ""

    @property
    def key(self) -> tuple[str, ...]:
        return self.pipeline, self.mode, self.server, self.setting

    @property
    def share(self) -> float:
        """Of the floor's speed."""
        if not (self.value and self.base):
            return 0
        return (
            self.value / self.base if self.mode in (SATURATED, POISSON) else self.base / self.value
        )

    def figure(self, value: float) -> Figure:
        if self.error or not value:
            return Figure.words("failed" if self.error else "none")
        if self.mode in (SATURATED, POISSON):
            return Figure(value, "/s")
        return Figure(value * 1e3, "ms") if value >= 0.01 else Figure(value * 1e6, "µs")


class Results:
    def __init__(self, path: Path, update: bool) -> None:
        self._path = path
        earlier = json.loads(path.read_text()) if update and path.exists() else []
        self.cells = {cell.key: cell for cell in (Cell(**one) for one in earlier)}

    def add(self, cell: Cell) -> None:
        self.cells[cell.key] = cell
        self._path.write_text(json.dumps(list(map(asdict, self.cells.values())), indent=1))
        self._path.with_suffix(".md").write_text("\n".join(t.as_markdown() for t in self.tables()))

    def best(self, pipeline: str, mode: str) -> dict[str, Cell]:
        """Each server's, of its settings."""
        best: dict[str, Cell] = {}
        for one in self.cells.values():
            if (one.pipeline, one.mode) == (pipeline, mode):
                best[one.server] = max(best.get(one.server, one), one, key=lambda cell: cell.share)
        return best

    def tables(self) -> Iterator[Table]:
        tables = (
            self._shares("Summary", [LATENCY, SATURATED]),
            self._shares("Poisson arrivals", [POISSON]),
            self._figures(),
            self._mixed(),
            self._targets(),
            self._failures(),
        )
        return (one for one in tables if one.rows)

    def _rows(self, modes: list[str]) -> Iterator[tuple[str, str, dict[str, Cell]]]:
        for mode in modes:
            for name, pipeline in MEASURED.items():
                cells = self.best(name, mode)
                if cells := {server: one for server, one in cells.items() if server != FLOOR}:
                    target = f"p99 within {pipeline.p99_target_s * 1e3:.0f} ms"
                    yield f"{name}, {target if mode == POISSON else _ROWS[mode]}", mode, cells

    def _shares(self, title: str, modes: list[str]) -> Table:
        table = Table(title, "share of the floor's speed")
        for name, _, cells in self._rows(modes):
            first = min(cells.values(), key=lambda one: bool(one.error))
            top = max(one.share for one in cells.values())
            row = table.rows[name] = {FLOOR: first.figure(first.base)}
            for server, one in cells.items():
                text = f"**{one.share:.2f}**" if one.share == top else f"{one.share:.2f}"
                row[server] = Figure(one.share, "", text) if one.share else one.figure(0)
            if (lead := _lead(cells)) is not None:
                row["lead over the best rival"] = Figure(lead, TIMES, f"{lead:.2f}{TIMES}")
        return table

    def _figures(self) -> Table:
        rows = self._rows(list(_ROWS))
        figures = {name: {s: _with_setting(c) for s, c in row.items()} for name, _, row in rows}
        return Table("Times and rates", "pipeline", figures)

    def _mixed(self) -> Table:
        table = Table("Mixed", "small requests' p99")
        for server, one in self.best(MIXED, MIXED).items():
            table.rows[server] = {
                "alone": one.figure(one.base),
                "beside large requests": one.figure(one.value),
                "slowdown": Figure.ratio(1 / one.share) if one.share else one.figure(0),
            }
        return table

    def _targets(self) -> Table:
        table = Table("Targets", "pipeline and target")

        def add(name: str, measured: object, is_met: bool) -> None:
            verdict = Figure.words("yes" if is_met else "**no**")
            table.rows[name] = {"measured": Figure.words(str(measured)), "met": verdict}

        for name, mode, cells in self._rows(list(_LEAST_LEADS)):
            if not (ours := cells.get(OURS)):
                continue
            if mode == LATENCY and 0 < ours.base < _SLOW_S:
                over, most = ours.value - ours.base, Figure(_MOST_OVERHEAD_S * 1e6, "µs")
                is_met = over <= _MOST_OVERHEAD_S
                add(f"{name}: at most {most} over the floor", Figure(over * 1e6, "µs"), is_met)
            else:
                is_met = ours.share >= _LEAST_SHARE
                add(f"{name}: {_LEAST_SHARE} of the floor", f"{ours.share:.3f}", is_met)
            if (lead := _lead(cells)) is not None:
                least = _LEAST_LEADS[mode]
                goal = f"{least}{TIMES} the best rival" if least > 1 else "ahead of every rival"
                row = ours.pipeline, mode
                has_gaps = any(one.error for one in self.cells.values() if one.key[:2] == row)
                measured = f"{lead:.3f}{TIMES}" + (", but some failed" if has_gaps else "")
                add(f"{name}: {goal}", measured, lead >= least)
        if ours := self.best(MIXED, MIXED).get(OURS):
            slowdown = 1 / ours.share if ours.share else math.inf
            goal = f"mixed: p99 within {_MOST_SLOWDOWN:.0f}{TIMES} of its own alone"
            add(goal, Figure.ratio(slowdown), slowdown <= _MOST_SLOWDOWN)
        return table

    def _failures(self) -> Table:
        failed = (one for one in self.cells.values() if one.error)
        rows = {", ".join(one.key): {"error": Figure.words(one.error)} for one in failed}
        return Table("Failures", "cell", rows)


def _with_setting(cell: Cell) -> Figure:
    figure = cell.figure(cell.value)
    is_batched = cell.setting == BATCHING.name and cell.value
    return Figure(figure.value, figure.unit, f"{figure}, batched") if is_batched else figure


def _lead(cells: dict[str, Cell]) -> float | None:
    """A ratio of shares, from which the machine's drift between two servers cancels out."""
    rivals = [one.share for name, one in cells.items() if not name.startswith(OURS)]
    return cells[OURS].share / max(rivals) if OURS in cells and any(rivals) else None
