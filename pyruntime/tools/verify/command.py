"""Calls a running graph, then each of its models alone, and reports where they first differ."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from pyruntime.tools.verify.client import Client, VerifyError, read_input
from pyruntime.tools.verify.comparison import Tolerance
from pyruntime.tools.verify.replay import replay
from pyruntime.tools.verify.report import ExitStatus, conclusion, table


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    options = _parser().parse_args(argv)
    try:
        body = read_input(options.input)
        with Client(options.url, options.header, options.timeout) as client:
            graph = client.transcribe(options.graph, options.model_version, body)
            rows = list(replay(graph, client, Tolerance(options.rtol, options.atol)))
    except VerifyError as error:
        print(f"error: {error}", file=sys.stderr)
        return ExitStatus.FAILED
    status, summary = conclusion(graph, rows)
    print(table(rows), summary, sep="\n\n")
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
    try:
        if 0 <= (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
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
