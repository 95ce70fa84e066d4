"""Runs the benchmarks, prints Markdown tables, and writes results.md and results.json.

All load goes to loopback. Run it with nothing else busy. docs/design/performance.md has the method.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import report
from compare import Plan
from end_to_end import at_rest, workloads
from micro import micro
from real import cache, contenders, suite
from report import Table
from scaling import scaling
from sequences import sequences
from servers import PYRUNTIME, Contestant, allow_more_files, install_triton
from workloads import write_repository

HERE = Path(__file__).resolve().parent
REAL = "real"
PARTS: dict[str, Callable[[Plan], Iterator[Table]]] = {
    "end-to-end": workloads,
    "at-rest": at_rest,
    "scaling": scaling,
    "sequences": sequences,
    "micro": micro,
}
_WITH_TRITON = {"at-rest", "end-to-end", "sequences"}


def _parser() -> argparse.ArgumentParser:
    parts = {REAL: suite.run, **PARTS}
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:12}{part.__doc__}" for name, part in parts.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=parts, metavar="PART", help="see below")
    add("--servers", nargs="+", choices=contenders.NAMES, default=contenders.NAMES)
    add("--pipelines", nargs="+", choices=suite.PIPELINES, help=f"implies --parts {REAL}")
    add("--modes", nargs="+", choices=suite.MODES, help=f"implies --parts {REAL}")
    add("--update", action="store_true", help="keep the other cells of the last real.json")
    add("--triton", type=_program, metavar="PATH", help="a tritonserver (default: install one)")
    add("--perf-analyzer", type=_program, metavar="PATH", help="for sequences beside Triton")
    add("--variant", action="append", default=[], metavar="FLAGS", help="also pyruntime with these")
    add("--rounds", type=_positive(int), default=5)
    add("--seconds", type=_positive(float), default=0.6, help="of a round; all times scale with it")
    add("--factor", type=_positive(int), default=10, help="from scaling's small cases to its large")
    add("--programs", type=Path, default=HERE.parent / "build", help="where bench_micro is")
    add("--output", type=Path, default=HERE.parent / "build/bench", metavar="FOLDER")
    return parser


def _program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"there is no program {name!r}")
    return path


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above zero")
        return value

    return number


def _check_programs(parts: list[str], programs: Path) -> None:
    if "micro" in parts and not (programs / "bench_micro").exists():
        sys.exit(f"micro needs {programs / 'bench_micro'}; run `make build`")
    if {"end-to-end", "scaling"} & set(parts) and not shutil.which("h2load"):
        sys.exit("h2load is not on PATH; it is in Debian's nghttp2-client, and Fedora's nghttp2")


def _triton(program: str | None) -> list[Contestant]:
    """Empty if it cannot be had here."""
    try:
        return [Contestant("Triton", [program or install_triton()], write_repository, is_peer=True)]
    except subprocess.CalledProcessError:
        print("Triton is left out: it could not be installed. See --triton.", file=sys.stderr)
        return []


def main() -> None:
    options = _parser().parse_args()
    parts = options.parts or ([REAL] if options.pipelines or options.modes else [REAL, *PARTS])
    _check_programs(parts, options.programs)
    allow_more_files()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    options.output.mkdir(parents=True, exist_ok=True)
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        # Or each server's time to ready would include compiling all that it imports.
        os.environ["PYTHONPYCACHEPREFIX"] = str(cache.FOLDER / "bytecode")

    ours = [
        Contestant(
            f"pyruntime {flags}".strip(), [*PYRUNTIME, *shlex.split(flags)], write_repository
        )
        for flags in ["", *options.variant]
    ]
    has_triton = "triton" in options.servers and _WITH_TRITON & set(parts)
    peers = _triton(options.triton) if has_triton else []
    method = {"rounds": options.rounds, "seconds": options.seconds, "factor": options.factor}
    plan = Plan(ours, peers, options.programs, options.perf_analyzer, **method)
    selection = suite.Selection(
        contenders.chosen(options.servers, ours, options.triton),
        options.pipelines or suite.PIPELINES,
        options.modes or suite.MODES,
        options.output / "real.json",
        options.update,
    )
    runs = PARTS | {REAL: partial(suite.run, selection)}
    hardware, versions = report.hardware(), report.versions()
    facts = "".join(f"| {key} | {value} |\n" for key, value in (hardware | versions).items())
    pages = [f"### Machine and versions\n\n| | |\n| --- | --- |\n{facts}"]
    print(pages[0], flush=True)

    results: dict[str, dict[str, object]] = {}
    document = {"hardware": hardware, "versions": versions, "method": method, "parts": results}
    for part in parts:
        began = time.monotonic()
        for table in runs[part](plan):
            results.setdefault(part, {})[table.title] = table.as_json()
            pages.append(table.as_markdown())
            print(pages[-1], flush=True)
            # After each table, so that a failure loses only its own.
            (options.output / "results.json").write_text(json.dumps(document, indent=1))
            (options.output / "results.md").write_text("\n".join(pages))
        print(f"{part} took {time.monotonic() - began:.0f} s\n", file=sys.stderr)
    print(f"The results are in {options.output}", file=sys.stderr)


if __name__ == "__main__":
    main()
