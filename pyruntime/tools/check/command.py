"""`pyruntime check`: its flags, and the report of what `findings` finds."""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pyruntime.config.errors import ConfigError, choices
from pyruntime.graphs import mermaid
from pyruntime.options import Options, parse_options
from pyruntime.supervisor.worker_requests import model_log
from pyruntime.tools.check.findings import Findings, check


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pyruntime check",
        usage="%(prog)s --model-repository DIR [--graph PATH] [--configs-only] "
        "[--draw [GRAPH ...]] [FLAG ...]",
        description="Validate and load models and graphs, without serving them.",
        epilog="`pyruntime serve --help` lists the server's flags.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--configs-only",
        action="store_true",
        help="load nothing, and allow weights, version folders, backends and GPUs to be absent",
    )
    parser.add_argument(
        "--draw",
        nargs="*",
        metavar="GRAPH",
        help="print these graphs, or all, as Mermaid; the report then goes to standard error",
    )
    return parser


def _show_model_logs() -> None:
    """Shows the models' log records, such as tracebacks. The server's own are in the report."""
    logging.getLogger("pyruntime").addHandler(logging.NullHandler())
    model_log.addHandler(logging.StreamHandler())


def main(argv: Sequence[str] | None = None) -> int:
    flags, server_flags = _parser().parse_known_args(argv)
    parsed = parse_options(server_flags)
    repository = replace(parsed.repository, startup_models=("*",), poll_s=0)
    _show_model_logs()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr is
    options = replace(parsed, repository=repository)
    if flags.draw is None:
        return _status(_print_report(options, flags.configs_only))
    with _stdout_to_stderr():
        report = _print_report(options, flags.configs_only)
    return max(_status(report), _print_drawings(report, flags.draw))


def _print_report(options: Options, configs_only: bool) -> dict[str, Findings]:
    """It is empty if there was nothing to check."""
    try:
        report, skipped = check(options, configs_only)
    except ConfigError as error:
        _print("error", [str(error)])
        return {}
    _print("warning", skipped)
    if not report:
        locations = ", ".join((*options.repository.locations, *options.repository.graph_paths))
        _print("error", [f"{locations}: there are no models here"])
        return {}
    for findings in report.values():
        _print("error", findings.errors)
        _print("warning", findings.warnings)
    errors = sum(len(findings.errors) for findings in report.values())
    warnings = len(skipped) + sum(len(findings.warnings) for findings in report.values())
    counts = ((len(report), "model"), (errors, "error"), (warnings, "warning"))
    print(", ".join(f"{count} {noun}{'' if count == 1 else 's'}" for count, noun in counts))
    return report


def _status(report: Mapping[str, Findings]) -> int:
    return 0 if report and not any(findings.errors for findings in report.values()) else 1


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By descriptor, so that it also holds for what the models print."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _print_drawings(report: Mapping[str, Findings], names: Sequence[str]) -> int:
    diagrams = {name: one.draw for name, one in report.items() if one.draw}
    if not diagrams:
        problem = "there is no ensemble, InferenceGraph or Pipeline to draw"
    elif unknown := [name for name in names if name not in diagrams]:
        problem = f"there is no graph named {unknown[0]!r}; {choices(unknown[0], diagrams)}"
    else:
        print(mermaid.flowchart([diagrams[name]() for name in names or diagrams]))
        return 0
    print(f"--draw: error: {problem}", file=sys.stderr)
    return 1


def _print(severity: str, lines: Sequence[str]) -> None:
    """In the form of a compiler's messages, which editors and CI services make into links."""
    for line in lines:
        location, _, problem = line.partition(": ")
        print(f"{location}: {severity}: {problem}")
