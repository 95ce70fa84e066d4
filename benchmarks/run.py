"""Runs the benchmarks, prints Markdown tables, and writes results.md, results.json and chart.png.

All load goes to loopback. Run it with nothing else busy. docs/design/performance.md has the method.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import chart
import mlserver_models
import report
from compare import Plan
from embedding import embedding
from end_to_end import at_rest, graphs, workloads
from micro import micro
from open_loop import open_loop
from report import Table
from scaling import scaling
from sequences import sequences
from servers import PYRUNTIME, Contestant, allow_more_files, running_mlserver
from workloads import write_repository

HERE = Path(__file__).resolve().parent
PARTS: dict[str, Callable[[Plan], Iterator[Table]]] = {
    "micro": micro,
    "at-rest": at_rest,
    "end-to-end": workloads,
    "open-loop": open_loop,
    "scaling": scaling,
    "graphs": graphs,
    "sequences": sequences,
    "embedding": embedding,
}
_PEERS = ("triton", "mlserver")
_WITH_PEERS = {"at-rest", "end-to-end", "open-loop", "sequences"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:12}{part.__doc__}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART", help="see below")
    add("--peers", nargs="*", choices=_PEERS, default=_PEERS, help="default: both; may be empty")
    add("--triton", type=_program, metavar="PATH", help="a tritonserver (default: install one)")
    add("--perf-analyzer", type=_program, metavar="PATH", help="for sequences beside Triton")
    add("--variant", action="append", default=[], metavar="FLAGS", help="also pyruntime with these")
    add("--rounds", type=_positive(int), default=5)
    add("--seconds", type=_positive(float), default=0.6, help="of each round")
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
    for part, name in ("micro", "bench_micro"), ("open-loop", "bench_open_loop"):
        if part in parts and not (programs / name).exists():
            sys.exit(f"{part} needs {programs / name}; run `make build`, with libnghttp2's headers")
    if set(parts) - {"micro", "at-rest", "open-loop", "sequences"} and not shutil.which("h2load"):
        sys.exit("h2load is not on PATH; it is in Debian's nghttp2-client, and Fedora's nghttp2")


def _peers(names: list[str], triton: str | None) -> list[Contestant]:
    """Those of them that can be had here."""
    peers = []
    if "triton" in names:
        if triton is None:
            install = subprocess.run([HERE / "get-triton", sys.executable], stdout=subprocess.PIPE)
            triton = None if install.returncode else install.stdout.decode().strip()
        if triton:
            peers.append(Contestant("Triton", [triton], write_repository, is_peer=True))
        else:
            print("Triton is left out: it could not be installed. See --triton.", file=sys.stderr)
    if "mlserver" in names:
        if importlib.util.find_spec("mlserver"):
            command = [sys.executable, "-m", "mlserver.cli.main"]
            write = mlserver_models.write_repository
            peers.append(Contestant("MLServer", command, write, running_mlserver, is_peer=True))
        else:
            print("MLServer is left out: it is not installed in this Python.", file=sys.stderr)
    return peers


def _version(contestant: Contestant) -> str:
    with contestant.serving() as server:
        return str(json.loads(server.get("/v2"))["version"])


def main() -> None:
    options = _parser().parse_args()
    _check_programs(options.parts, options.programs)
    allow_more_files()
    options.output.mkdir(parents=True, exist_ok=True)
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        # Or each server's time to ready would include compiling all that it imports.
        os.environ["PYTHONPYCACHEPREFIX"] = str(options.output.resolve() / "bytecode")

    ours = [
        Contestant(
            f"pyruntime {flags}".strip(), [*PYRUNTIME, *shlex.split(flags)], write_repository
        )
        for flags in ["", *options.variant]
    ]
    peers = _peers(options.peers if _WITH_PEERS & set(options.parts) else [], options.triton)
    method = {"rounds": options.rounds, "seconds": options.seconds, "factor": options.factor}
    plan = Plan(ours, peers, options.programs, options.perf_analyzer, **method)
    hardware = report.hardware()
    versions = report.versions() | {one.name: _version(one) for one in peers}
    facts = "".join(f"| {key} | {value} |\n" for key, value in (hardware | versions).items())
    pages = [f"### Machine and versions\n\n| | |\n| --- | --- |\n{facts}"]
    print(pages[0], flush=True)

    tables: dict[str, Table] = {}
    results: dict[str, dict[str, object]] = {}
    document = {"hardware": hardware, "versions": versions, "method": method, "parts": results}
    for part in options.parts:
        began = time.monotonic()
        for table in PARTS[part](plan):
            tables[table.title] = table
            results.setdefault(part, {})[table.title] = table.as_json()
            pages.append(table.as_markdown())
            print(pages[-1], flush=True)
        print(f"{part} took {time.monotonic() - began:.0f} s\n", file=sys.stderr)
        # After each part, so that a failure loses only its own.
        (options.output / "results.json").write_text(json.dumps(document, indent=1))
        (options.output / "results.md").write_text("\n".join(pages))

    caption = f"{hardware['CPU']}, {hardware['cores']} cores"
    chart.draw(tables, caption, options.output / "chart.png")
    print(f"The results are in {options.output}", file=sys.stderr)


if __name__ == "__main__":
    main()
