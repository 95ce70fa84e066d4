"""Finds all that is wrong with the models and graphs, where the server stops at the first few.

It runs the server's own reader, graph compiler and loader. The server does not compile a graph
whose step has failed, so here a stand-in takes the place of each model whose tensors are unknown.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import uvloop

from pyruntime.config.errors import ConfigError, DeferredCheck, at
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs.definition import Scope
from pyruntime.graphs.diagram import Diagram
from pyruntime.graphs.steps import Models
from pyruntime.options import ControlMode, Options, RepositoryOptions
from pyruntime.plugins import load_plugins, manifest_kinds
from pyruntime.repository.catalog import serving_configs
from pyruntime.repository.dependencies import steps_first, steps_of
from pyruntime.repository.diagrams import draw
from pyruntime.repository.graph_builder import compile_graph, fused_groups
from pyruntime.repository.manager import Repository
from pyruntime.repository.model_spec import ModelSpec, SpecReader
from pyruntime.repository.sources.manifests.storage import StoredSource
from pyruntime.repository.sources.stores import Stores
from pyruntime.repository.version_loader import backend_problems
from pyruntime.supervisor.runtime import Runtime


@dataclass
class Findings:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    draw: Callable[[], Diagram] | None = None  # of a graph that could be read


def check(options: Options, configs_only: bool) -> tuple[dict[str, Findings], list[str]]:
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
    reader = SpecReader(options, stores.scratch, _defines_auto_complete)
    deferred = [DeferredCheck.MACHINE] if configs_only else []
    report, specs = {}, {}
    for name, sources in sorted(stores.listing().items()):
        is_stored = isinstance(sources[0], StoredSource)
        if configs_only and is_stored and not Path(sources[0].label).is_dir():
            report[name] = Findings()  # its document is valid, and its storage may be elsewhere
            continue
        try:
            spec = specs[name] = reader.read(name, sources, deferred=deferred)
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
    runtime = Runtime(Options.pool_bytes, hands_off=False)
    try:
        repository = Repository(runtime, options, stores)
        await repository.load()
        loaded = serving_configs(repository.catalog)
        failures = {
            name: one.reason for name, one in repository.catalog.items() if not one.versions
        }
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
            config, graph = compile_graph(spec, Scope(models, definitions, fed))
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
