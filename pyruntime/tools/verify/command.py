"""Calls a running graph, then each of its models alone, and reports where they first differ."""

import argparse
import contextlib
import enum
import math
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pyruntime.common.transcript import RecordedCall
from pyruntime.tools.verify.client import Client, VerifyError, read_input
from pyruntime.tools.verify.comparison import Tolerance
from pyruntime.tools.verify.replay import StepResult, Verdict, replay


class ExitStatus(enum.IntEnum):
    AGREES = 0
    DIFFERS = 1
    FAILED = 2
    INCOMPLETE = 3


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    options = _parser().parse_args(argv)
    try:
        body = read_input(options.input)
        with contextlib.closing(Client(options.url, options.header, options.timeout)) as client:
            graph = client.transcribe(options.graph, options.model_version, body)
            rows = list(replay(graph, client, Tolerance(options.rtol, options.atol)))
    except VerifyError as error:
        print(f"error: {error}", file=sys.stderr)
        return ExitStatus.FAILED
    status, summary = _conclusion(graph, rows)
    print(_table(rows), summary, sep="\n\n")
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pyruntime verify",
        description=__doc__,
        epilog="exit status: 0 all agree; 1 something differs; 2 the graph could not be called, "
        "or failed; 3 nothing differs, but some steps could not be replayed",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("graph", metavar="GRAPH", help="an ensemble, an InferenceGraph or a Pipeline")
    add("--input", required=True, type=Path, metavar="FILE", help="a request's JSON, or a .npz")
    add("--url", default="http://localhost:8000", help="the HTTP port (default: %(default)s)")
    add("--model-version", default="", metavar="N", help="of the graph (default: the latest)")
    add("--rtol", type=_amount, default=1e-5, help="relative tolerance (default: %(default)s)")
    add("--atol", type=_amount, default=1e-8, help="absolute tolerance (default: %(default)s)")
    add("--timeout", type=_seconds, default=60, metavar="S", help="for each call (default: 60)")
    add(
        "--header",
        type=_headers,
        action="extend",
        default=[],
        metavar="'NAME: VALUE'",
        help="sent with every call, or @FILE for one on each of its lines; repeatable",
    )
    return parser


def _amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(text)) < math.inf:
            return number
    raise argparse.ArgumentTypeError(f"found {text!r}; expected a number, from 0 up")


def _seconds(text: str) -> float:
    if not 0 < (seconds := _amount(text)) <= 1e6:
        raise argparse.ArgumentTypeError(f"found {text!r}; expected over 0, and up to 1000000")
    return seconds


def _headers(text: str) -> list[tuple[bytes, bytes]]:
    if not text.startswith("@"):
        return [_header(text)]
    try:
        lines = Path(text[1:]).read_text("utf-8-sig", "surrogateescape").split("\n")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {text[1:]}: {error.strerror}") from None
    return [_header(line) for line in map(str.strip, lines) if line and not line.startswith("#")]


def _header(text: str) -> tuple[bytes, bytes]:
    name, colon, value = text.encode(errors="surrogateescape").partition(b":")
    if not (name and colon):
        raise argparse.ArgumentTypeError("expected the like of 'Authorization: Bearer abc'")
    return name.lower(), value.strip()


def _table(rows: Sequence[StepResult]) -> str:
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


def _conclusion(graph: RecordedCall, rows: Sequence[StepResult]) -> tuple[ExitStatus, str]:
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
