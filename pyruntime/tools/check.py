"""`pyruntime check`: reports all that is wrong with models and graphs, without serving them.

It runs the server's own reader, graph compiler and loader. The server does not compile a graph
whose step has failed, so here a stand-in takes the place of each model whose tensors are unknown.
"""

import argparse
import contextlib
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import uvloop

from pyruntime.config.errors import ConfigError, DeferredCheck, at, choices
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import mermaid
from pyruntime.graphs.definition import Scope
from pyruntime.graphs.diagram import Diagram
from pyruntime.graphs.steps import Models, steps_first
from pyruntime.options.fields import ControlMode, Options, RepositoryOptions
from pyruntime.options.resolve import parse_options
from pyruntime.plugins import load_plugins, manifest_kinds
from pyruntime.repository.catalog import serving_configs
from pyruntime.repository.diagrams import draw
from pyruntime.repository.fused_steps import fused_groups
from pyruntime.repository.manager import Repository
from pyruntime.repository.model_spec import ModelSpec, SpecReader, steps_of
from pyruntime.repository.sources.manifests.storage import StoredSource
from pyruntime.repository.sources.stores import Stores
from pyruntime.repository.version_loader import backend_problems
from pyruntime.supervisor.control_socket import model_log
from pyruntime.supervisor.runtime import Runtime


@dataclass
class Findings:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    draw: Callable[[], Diagram] | None = None  # of a graph that could be read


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


def main(argv: Sequence[str] | None = None) -> int:
    flags, server_flags = _parser().parse_known_args(argv)
    parsed = parse_options(server_flags)
    repository = replace(parsed.repository, startup_models=("*",), poll_s=0)
    # Show the models' log records, such as tracebacks. The server's own are in the report.
    logging.getLogger("pyruntime").addHandler(logging.NullHandler())
    model_log.addHandler(logging.StreamHandler())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr is
    options = replace(parsed, repository=repository)
    draws = flags.draw is not None
    with _stdout_to_stderr() if draws else contextlib.nullcontext():
        report = _print_report(options, flags.configs_only)
    status = 0 if report and not any(findings.errors for findings in report.values()) else 1
    return max(status, _print_drawings(report, flags.draw)) if draws else status


def _print_report(options: Options, configs_only: bool) -> dict[str, Findings]:
    """It is empty if there was nothing to check."""
    try:
        report, skipped = _check(options, configs_only)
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


def _check(options: Options, configs_only: bool) -> tuple[dict[str, Findings], list[str]]:
    """What is wrong with each model, and the documents that are skipped.

    Raises ConfigError if a repository cannot be listed.
    """
    repository = options.repository
    stores = Stores(repository, manifest_kinds(load_plugins(options)))
    report, specs = _read(repository, stores, configs_only)
    declared = {
        name: dict.fromkeys(spec.versions or _versions_called(name, specs), spec.config)
        for name, spec in specs.items()
        if _declares_tensors(spec, repository)
    }
    loaded, failures = ({}, {}) if configs_only else uvloop.run(_load(options, stores))
    _check_graphs(repository, specs, {**declared, **loaded}, report)
    for name, spec in specs.items():
        # Loading has the last word, though it stops at fewer problems than the checks before it.
        if name in loaded:
            report[name].errors.clear()  # it completed its configuration through imported code
        elif name in failures and not report[name].errors and not failures.keys() & spec.steps:
            reason = failures[name].rstrip()
            if reason.startswith(spec.config_file.label):
                report[name].errors += reason.split("\n")
            else:
                report[name].errors.append(f"{spec.files.label}: {reason}")
    if repository.control_mode is ControlMode.NONE:  # so none can be added later
        for name in repository.fused_steps.keys() - report.keys():
            report[name] = Findings([f"--fuse-steps={name}: there is no such ensemble"])
    stores.scratch.close()
    return report, stores.manifests.skipped if stores.manifests else []


def _read(
    options: RepositoryOptions, stores: Stores, configs_only: bool
) -> tuple[dict[str, Findings], dict[str, ModelSpec]]:
    """The findings of every model, and the specs of those that can be read."""
    deferred = [DeferredCheck.MACHINE] if configs_only else []
    reader = SpecReader(options, stores.scratch, _defines_auto_complete, deferred)
    report, specs = {}, {}
    for name, sources in sorted(stores.listing().items()):
        is_stored = isinstance(sources[0], StoredSource)
        if configs_only and is_stored and not Path(sources[0].label).is_dir():
            report[name] = Findings()  # its document is valid, and its storage may be elsewhere
            continue
        try:
            spec = specs[name] = reader.read(name, sources)
        except ConfigError as error:
            report[name] = Findings([] if error.deferral in deferred else [str(error)])
            continue
        findings = report[name] = Findings(spec.errors, spec.warnings)
        for problem in map(at, backend_problems(spec.config.backend) if spec.config else ()):
            lines = findings.warnings if problem.deferral in deferred else findings.errors
            lines += spec.config_file.locate([problem])
    return report, specs


async def _load(options: Options, stores: Stores) -> tuple[Models, dict[str, str]]:
    """Loads and unloads everything. Returns the completed configurations, and the failures."""
    runtime = Runtime(Options.pool_bytes)
    try:
        repository = Repository(runtime, options, stores)
        await repository.load()
        catalog = repository.catalog
        loaded = serving_configs(catalog)
        failures = {name: one.reason for name, one in catalog.items() if not one.versions}
        await repository.unload()
    finally:
        await runtime.close()
    return loaded, failures


def _check_graphs(
    options: RepositoryOptions,
    specs: Mapping[str, ModelSpec],
    known: dict[str, Mapping[int, ModelConfig]],
    report: Mapping[str, Findings],
) -> None:
    """Compiles each graph after its steps, and adds it to the models whose tensors are `known`."""
    models = {name: known.get(name) or _stand_in(name, specs) for name in report}
    definitions = {name: one.definition for name, one in specs.items() if one.definition}
    steps = steps_of(specs)
    for name in steps_first((name for name in specs if specs[name].is_graph), steps):
        spec, findings = specs[name], report[name]
        findings.draw = partial(draw, spec, known)
        if spec.definition:
            findings.warnings += spec.definition.warnings(definitions)
        elif not spec.steps:
            continue  # reading it has reported that
        elif any(_is_decoupled(models[step]) for step in spec.steps if step in models):
            for config in models[name].values():  # even if it has errors, for its callers' sake
                config.model_transaction_policy.decoupled = True
        with _reporting(spec, findings):
            spec.refuse_cycle(steps)
        with _reporting(spec, findings):
            fed = [one for one in definitions.values() if name in one.sources]
            config, graph = spec.compile(Scope(models, definitions, fed))
            if not findings.errors and known.keys() >= set(spec.steps):
                fused_groups(spec, graph, known, options)
                models[name] = known.setdefault(name, dict.fromkeys(models[name], config))


@contextlib.contextmanager
def _reporting(spec: ModelSpec, findings: Findings) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        lines = spec.config_file.explain(error).split("\n")
        findings.errors += [line for line in lines if line not in findings.errors]


def _stand_in(name: str, specs: Mapping[str, ModelSpec]) -> dict[int, ModelConfig]:
    """A schemaless model with this one's versions, which is decoupled if this one is."""
    spec, config = specs.get(name), ModelConfig()
    if spec and spec.config:
        config.model_transaction_policy.CopyFrom(spec.config.model_transaction_policy)
    return dict.fromkeys((spec and spec.versions) or _versions_called(name, specs), config)


def _versions_called(name: str, specs: Mapping[str, ModelSpec]) -> set[int]:
    """The versions that a model is assumed to have, if its folders cannot tell."""
    pins = (pin for spec in specs.values() for pin in spec.pins)
    return {1, *(number for model, number in pins if model == name and number > 0)}


def _is_decoupled(versions: Mapping[int, ModelConfig]) -> bool:
    return all(one.model_transaction_policy.decoupled for one in versions.values())


def _declares_tensors(spec: ModelSpec, options: RepositoryOptions) -> bool:
    """Whether its configuration has all that there is to know about its inputs and outputs."""
    config = spec.config
    if config is None or not config.input or not config.output:
        return False
    if options.completes_configs and _defines_auto_complete(spec.files.folder):
        return False
    return all(tensor.data_type and tensor.dims for tensor in (*config.input, *config.output))


def _defines_auto_complete(folder: Path) -> bool:
    """Judged from the model's source, since it may be impossible to run here."""
    sources = (path for path in folder.glob("*/*.py") if path.is_file())
    return any(b"auto_complete_config" in path.read_bytes() for path in sources)
