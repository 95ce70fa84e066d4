"""Finds all that is wrong with the models and graphs, where loading stops at the first few."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import uvloop

from pyruntime.config.errors import ConfigError, DeferredCheck, at
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import steps
from pyruntime.graphs.definition import Scope
from pyruntime.graphs.diagram import Diagram
from pyruntime.graphs.ensemble import compiler, fusion
from pyruntime.options import ControlMode, Options
from pyruntime.plugins import load_plugins, manifest_kinds
from pyruntime.repository.catalog import Catalog
from pyruntime.repository.diagrams import draw
from pyruntime.repository.manager import Repository
from pyruntime.repository.model_spec import ModelSpec, Reader, copy_of
from pyruntime.repository.runtime import Runtime
from pyruntime.repository.sources.manifests.storage import StoredSource
from pyruntime.repository.sources.model_source import Scratch
from pyruntime.repository.sources.stores import Stores
from pyruntime.supervisor.instances import backend_problems


@dataclass
class Findings:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    draw: Callable[[], Diagram] | None = None  # of a graph that could be read


def check(options: Options, configs_only: bool) -> tuple[dict[str, Findings], list[str]]:
    """What is wrong with each model, and the documents that are skipped.

    Raises ConfigError if a repository cannot be listed.
    """
    scratch = Scratch()
    stores = Stores(options, scratch, manifest_kinds(load_plugins(options)))
    reader = Reader(options.repository, scratch, _defines_auto_complete)
    excuses = [DeferredCheck.MACHINE] if configs_only else []
    report: dict[str, Findings] = {}
    drafts: dict[str, ModelSpec] = {}
    for name, places in sorted(stores.listing().items()):
        is_stored = isinstance(places[0], StoredSource)
        if configs_only and is_stored and not Path(places[0].label).is_dir():
            report[name] = Findings()  # its document is sound, and its storage may be elsewhere
            continue
        try:
            draft = drafts[name] = reader.read(name, places, excuses=excuses)
        except ConfigError as error:
            report[name] = Findings([] if error.excuse in excuses else [str(error)])
            continue
        findings = report[name] = Findings(draft.errors, draft.warnings)
        for problem in map(at, backend_problems(draft.config.backend) if draft.config else ()):
            lines = findings.warnings if problem.excuse in excuses else findings.errors
            lines += draft.origin.locate([problem])

    catalog = {} if configs_only else uvloop.run(_load(options, stores))
    models = _known_models(drafts, catalog, options.repository.completes_configs)
    steps_of = {name: draft.steps for name, draft in drafts.items() if draft.steps}
    outlines = {
        name: _outline(one, drafts) for name, one in drafts.items() if one.versions or one.config
    }
    ensembles = {name: steps_of[name] for name in steps_of if drafts[name].is_ensemble}
    _mark_decoupled(ensembles, outlines | models)
    _check_graphs(drafts, models, outlines, report)
    callees = outlines | models
    for name, draft in drafts.items():
        if name in ensembles:
            problems = [
                *compiler.cycle_problems(draft.config, steps_of),
                *compiler.problems(draft.config, callees, report.keys() - callees.keys()),
            ]
            report[name].errors += draft.origin.locate(problems)
            if not report[name].errors and models.keys() >= set(draft.steps):
                report[name].errors += _fusion_problems(options, draft, models)
        if draft.is_graph:
            report[name].draw = partial(draw, draft, models)
        if name in catalog:
            _add_outcome(report[name], draft, catalog)
    if options.repository.control_mode is ControlMode.NONE:  # in which none can come later
        for name in options.repository.fused_steps.keys() - report.keys():
            report[name] = Findings([f"--fuse-steps={name}: there is no such ensemble"])
    scratch.close()
    return report, stores.manifests.skipped if stores.manifests else []


def _check_graphs(
    drafts: Mapping[str, ModelSpec],
    models: dict[str, dict[int, ModelConfig]],
    outlines: steps.Models,
    report: Mapping[str, Findings],
) -> None:
    """Compiles the manifests' graphs whose steps are all known, which makes them known in turn."""
    definitions = {name: one.definition for name, one in drafts.items() if one.definition}
    steps_of = {name: draft.steps for name, draft in drafts.items()}
    for name, definition in definitions.items():
        report[name].errors += steps.cycle_problems(definition, steps_of)
        report[name].errors += steps.problems(definition, {**outlines, **models}, unknown=report)
        report[name].warnings += definition.warnings(definitions)
    waiting = {name for name in definitions if not report[name].errors and name not in models}
    while ready := [name for name in waiting if models.keys() >= set(steps_of[name])]:
        waiting.difference_update(ready)
        for name in ready:
            fed = [one for one in definitions.values() if name in one.sources]
            try:
                config, _ = definitions[name].compile(Scope(models, definitions, fed))
                models[name] = {1: config}
            except ConfigError as error:
                report[name].errors += str(error).split("\n")


def _fusion_problems(options: Options, draft: ModelSpec, models: steps.Models) -> list[str]:
    try:
        if chosen := options.repository.fused_steps.get(draft.name):
            graph = compiler.compile_ensemble(copy_of(draft.config), draft.files.folder, models)
            fusion.chosen_runs(draft.config, graph, models, chosen)
    except ConfigError as error:
        return str(error).split("\n")
    return []


def _add_outcome(findings: Findings, draft: ModelSpec, catalog: Catalog) -> None:
    """Loading has the last word, though it stops at fewer problems than the checks before it."""
    entry = catalog[draft.name]
    blames_step = any(step in catalog and not catalog[step].versions for step in draft.steps)
    if entry.versions:
        findings.errors.clear()  # the model completed its configuration through imported code
    elif not findings.errors and not blames_step:
        reason, label = entry.reason.rstrip(), draft.files.label
        findings.errors += (
            reason.split("\n") if reason.startswith(draft.origin.label) else [f"{label}: {reason}"]
        )


async def _load(options: Options, stores: Stores) -> Catalog:
    """Load every model as the server would, and unload them again."""
    runtime = Runtime(Options.pool_bytes, hands_off=False)
    try:
        repository = Repository(runtime, options, stores)
        await repository.load()
        catalog = dict(repository.catalog)
        await repository.unload()
    finally:
        await runtime.close()
    return catalog


def _defines_auto_complete(folder: Path) -> bool:
    """Told from the model's source, which may not be possible to run here."""
    sources = (path for path in folder.glob("*/*.py") if path.is_file())
    return any(b"auto_complete_config" in path.read_bytes() for path in sources)


def _known_models(
    drafts: Mapping[str, ModelSpec], catalog: Catalog, completes: bool
) -> dict[str, dict[int, ModelConfig]]:
    """The models whose inputs and outputs are known, so that ensembles can be held to them."""
    models = {}
    for name, draft in drafts.items():
        if name in catalog and catalog[name].versions:
            models[name] = {n: one.config for n, one in catalog[name].versions.items()}
        elif _is_declared(draft) and not (completes and _defines_auto_complete(draft.files.folder)):
            models[name] = dict.fromkeys(_versions_of(draft, drafts), draft.config)
    return models


def _outline(draft: ModelSpec, drafts: Mapping[str, ModelSpec]) -> dict[int, ModelConfig]:
    """A model that takes any tensors, but has the draft's versions, and streams if that does."""
    config = ModelConfig()
    if draft.config:
        config.model_transaction_policy.CopyFrom(draft.config.model_transaction_policy)
    return dict.fromkeys(_versions_of(draft, drafts), config)


def _versions_of(draft: ModelSpec, drafts: Mapping[str, ModelSpec]) -> Iterable[int]:
    return draft.versions or {1, *_versions_called(draft.name, drafts)}


def _mark_decoupled(steps_of: Mapping[str, Sequence[str]], models: steps.Models) -> None:
    """As loading does, to each ensemble that has a decoupled step, however deep."""
    streaming = [
        name
        for name, versions in models.items()
        if all(one.model_transaction_policy.decoupled for one in versions.values())
    ]
    for step in streaming:
        for name, called in steps_of.items():
            if step in called and name not in streaming:
                streaming.append(name)
                for config in models.get(name, {}).values():
                    config.model_transaction_policy.decoupled = True


def _is_declared(draft: ModelSpec) -> bool:
    config = draft.config
    if config is None or not config.input or not config.output:
        return False
    return all(tensor.data_type and tensor.dims for tensor in (*config.input, *config.output))


def _versions_called(name: str, drafts: Mapping[str, ModelSpec]) -> Iterator[int]:
    for draft in drafts.values():
        for step in draft.config.ensemble_scheduling.step if draft.config else ():
            if step.model_name == name and step.model_version > 0:
                yield step.model_version
