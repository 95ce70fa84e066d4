"""Takes each server through its settings, starting it once for each, and measures what suits."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from compare import Plan
from report import Table

from real.contenders import (
    BATCHING,
    CORES,
    DEFAULTS,
    ONE_WORKER,
    PER_CORE,
    Contender,
    Running,
    Setting,
    Work,
)
from real.floor import Floor
from real.modes import Measured, Modes
from real.pipelines import MEASURED
from real.pipelines.mixed import BULK, SMALL
from real.results import FLOOR, LATENCY, MIXED, OURS, POISSON, SATURATED, Cell, Results

PIPELINES = (*MEASURED, MIXED)
MODES = (LATENCY, SATURATED, POISSON)
_MOST_LOG = 8000  # characters, of a server that fails
_SUITED = {
    DEFAULTS: (*MODES, MIXED),
    ONE_WORKER: (LATENCY,),
    PER_CORE: (SATURATED, POISSON, MIXED),
    BATCHING: (SATURATED, POISSON),
}
# There are eleven servers and settings to saturate, and only pyruntime's are held to targets.
_RIVALS_ROUNDS = {LATENCY: 3, SATURATED: 2}


@dataclass(frozen=True)
class Selection:
    contenders: Sequence[Contender]
    pipelines: Sequence[str]
    modes: Sequence[str]
    path: Path  # of the results
    update: bool  # keeps the cells there that this run does not measure


def run(selection: Selection, plan: Plan) -> Iterator[Table]:
    """Real pipelines, beside five other servers and the same code with no server."""
    results = Results(selection.path, selection.update)
    pipelines = {name: MEASURED[name] for name in selection.pipelines if name != MIXED}
    if MIXED in selection.pipelines:
        pipelines |= {one.name: one for one in (SMALL, *BULK)}
    given = {name: (one.files().resolve(), one.requests()) for name, one in pipelines.items()}
    with Floor(given, 1, CORES) as alone, Floor(given, CORES, 1) as per_core:
        works = {name: Work(pipelines[name], *given[name], alone.answers[name]) for name in given}
        race = _Race(selection, Modes(alone, per_core, plan.seconds), works, plan.rounds, results)
        race.measure_floor()
        for contender in selection.contenders:
            for setting in contender.settings:
                race.measure(contender, setting)
    yield from results.tables()
    if any(one.error for one in results.cells.values() if one.server.startswith(OURS)):
        sys.exit("pyruntime failed some of the real pipelines")


class _Race:
    def __init__(
        self, selection: Selection, modes: Modes, works: dict[str, Work], rounds: int, into: Results
    ) -> None:
        self._modes, self._works, self._rounds, self._results = modes, works, rounds, into
        self._began = time.monotonic()
        self._wanted = [
            (name, mode)
            for name in selection.pipelines
            for mode in ([MIXED] if name == MIXED else MODES)
            if mode in (*selection.modes, MIXED)
        ]
        self._saturated: dict[tuple[str, str, Setting], Measured] = {}
        self._floor_holds: dict[str, float] = {}  # the share of its saturated rate, by pipeline

    def measure_floor(self) -> None:
        """In the modes that take too long to repeat beside each server."""
        for name, mode in self._wanted:
            if mode == MIXED:
                small, *bulk = self._served(name)
                measured = self._modes.mixed_floor(small, bulk)
                self._add(Cell(name, mode, FLOOR, "", measured.value, measured.base))
            elif mode == POISSON:
                work = self._works[name]
                saturated = self._modes.floor_rate(work)
                run = partial(self._modes.per_core.run, work.pipeline)
                rate = self._modes.highest_rate(run, work, saturated)
                self._floor_holds[name] = rate / saturated
                self._add(Cell(name, mode, FLOOR, "", rate, rate))

    def measure(self, contender: Contender, setting: Setting) -> None:
        """A pipeline that fails is recorded as such, and the rest get a fresh server."""
        cells = [
            Cell(name, mode, contender.name, setting.name)
            for name, mode in self._wanted
            if mode in _SUITED[setting]
        ]
        while cells:
            is_alone = setting.batches and contender.polls_for_batches
            group = [one for one in cells if one.pipeline == cells[0].pipeline or not is_alone]
            works = {w.pipeline.name: w for one in group for w in self._served(one.pipeline)}
            failing = group  # if it does not start
            with contextlib.ExitStack() as stack:
                try:
                    server = stack.enter_context(contender.serving(setting, [*works.values()]))
                    self._say(f"{contender.name}, {setting.name}: started")
                    for cell in group:
                        failing = [one for one in cells if one.pipeline == cell.pipeline]
                        measured = self._measure(server, cell, setting)
                        self._add(replace(cell, value=measured.value, base=measured.base))
                        cells.remove(cell)
                except (Exception, SystemExit) as error:
                    print(f"{contender.name}: {str(error)[:_MOST_LOG]}", file=sys.stderr)
                    reason = (str(error) or repr(error)).splitlines()[0][-200:]
                    for cell in failing:
                        self._add(replace(cell, error=reason))
                        cells.remove(cell)

    def _served(self, name: str) -> list[Work]:
        names = [one.name for one in (SMALL, *BULK)] if name == MIXED else [name]
        return [self._works[one] for one in names]

    def _measure(self, server: Running, cell: Cell, setting: Setting) -> Measured:
        work, *bulk = self._served(cell.pipeline)
        if cell.mode == MIXED:
            return self._modes.mixed(server, work, bulk)
        rounds = self._rounds
        if setting != DEFAULTS:
            rounds = min(rounds, _RIVALS_ROUNDS[LATENCY if cell.mode == LATENCY else SATURATED])
        if cell.mode == LATENCY:
            return self._modes.latency(server, work, rounds)
        if (key := (cell.server, cell.pipeline, setting)) not in self._saturated:
            self._saturated[key] = self._modes.saturated(server, work, rounds)
        saturated = self._saturated[key]
        if cell.mode == SATURATED:
            return saturated
        floor = saturated.base * self._floor_holds[cell.pipeline]  # what it would hold just now
        above = 0.0
        unbatched = self._saturated.get((cell.server, cell.pipeline, PER_CORE))
        if setting == BATCHING and unbatched:
            if saturated.value / saturated.base <= unbatched.value / unbatched.base:
                return Measured(0, floor)  # batches that add no speed only add to the wait
            above = self._results.cells[replace(cell, setting=PER_CORE.name).key].share * floor
        run = partial(server.run, work)
        return Measured(self._modes.highest_rate(run, work, saturated.value, above), floor)

    def _add(self, cell: Cell) -> None:
        self._results.add(cell)
        figures = f"{cell.figure(cell.value)} against {cell.figure(cell.base)}: {cell.share:.2f}"
        self._say(f"{', '.join(filter(None, cell.key))}: {cell.error or figures}")

    def _say(self, text: str) -> None:
        print(f"{time.monotonic() - self._began:4.0f} s  {text}", file=sys.stderr, flush=True)
