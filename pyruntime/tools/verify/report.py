"""The output of `pyruntime verify`: a table of steps, a conclusion and an exit status."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Sequence

from pyruntime.common.transcript import RecordedCall
from pyruntime.tools.verify.replay import StepResult, Verdict


class ExitStatus(enum.IntEnum):
    AGREES = 0
    DIFFERS = 1
    FAILED = 2
    INCOMPLETE = 3


def table(rows: Sequence[StepResult]) -> str:
    lines = [("step", "in graph", "alone", "")]
    for row in rows:
        is_noted = row.note and row.verdict is not Verdict.DIFFERS
        outcome = f"{row.verdict.value}: {row.note}" if is_noted else row.verdict.value
        lines.append((_name(row), _time(row.seconds), _time(row.seconds_alone), outcome))
    width = max(len(line[0]) for line in lines)
    return "\n".join(
        f"{name:{width}}  {inside:>11}  {alone:>11}  {outcome}".rstrip()
        for name, inside, alone, outcome in lines
    )


def conclusion(graph: RecordedCall, rows: Sequence[StepResult]) -> tuple[ExitStatus, str]:
    if first := next((row for row in rows if row.verdict is Verdict.DIFFERS), None):
        return ExitStatus.DIFFERS, f"The first difference is at {_name(first)}: {first.note}"
    if graph.error is not None:
        return ExitStatus.FAILED, f"The graph failed: {graph.error!r}"
    counts = Counter(row.verdict for row in rows)
    same, skipped = counts[Verdict.SAME], counts[Verdict.NOT_REPLAYED]
    if skipped or not same:
        summary = f"Nothing differs, but only {same} of {same + skipped} calls could be replayed."
        return ExitStatus.INCOMPLETE, summary
    return ExitStatus.AGREES, f"Nothing differs, in {same} call{'s' * (same != 1)}."


def _name(row: StepResult) -> str:
    return "/".join(part if part.isprintable() else repr(part) for part in row.path)


def _time(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.2f} ms"
