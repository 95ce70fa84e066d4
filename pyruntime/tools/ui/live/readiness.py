"""For the live view: whether each model is ready, and if not, why."""

from __future__ import annotations

import asyncio

from msgspec import Struct

from pyruntime.repository.catalog import Catalog, State
from pyruntime.repository.index import UNLOADED
from pyruntime.repository.loaded_version import LoadedVersion
from pyruntime.repository.manager import Repository
from pyruntime.repository.model_spec import ModelSpec
from pyruntime.supervisor.readiness import Readiness


class ModelReadiness(Struct):
    name: str
    version: str  # empty if the model has none that has loaded or failed
    state: str
    reason: str


async def list_readiness(repository: Repository, readiness: Readiness) -> list[ModelReadiness]:
    """Of the models that are meant to serve. It reads no store, since one may be remote."""
    asked = list({probe.model for probe in readiness.probes})
    answers = await asyncio.gather(*(readiness.check([model]) for model in asked))
    failed_probe = {model for model, answer in zip(asked, answers, strict=True) if not answer}

    catalog, graphs = repository.catalog, repository.graphs()
    found = []
    for row in repository.known_rows():
        one = ModelReadiness(
            row["name"], row.get("version", ""), row["state"], row.get("reason", "")
        )
        if one.state == State.UNLOADING.value or one.reason == UNLOADED:
            continue
        if version := serving(catalog, one.name, one.version):
            if not version.model.is_ready:
                spec = graphs.get(one.name)
                problems = _step_problems(spec, catalog) if spec else ""
                one.reason = problems or version.health.outage or one.reason
            elif version.model in failed_probe:
                one.state, one.reason = State.UNAVAILABLE.value, "its is_ready() does not say yes"
        found.append(one)
    for name in graphs.keys() - {one.name for one in found}:
        found.append(
            ModelReadiness(name, "", State.UNAVAILABLE.value, _step_problems(graphs[name], catalog))
        )
    return sorted(found, key=lambda one: one.name)


def serving(catalog: Catalog, name: str, version: str) -> LoadedVersion | None:
    """An empty `version` is the latest."""
    versions = catalog[name].versions if name in catalog else {}
    return versions.get(int(version) if version else max(versions, default=0))


def _step_problems(graph: ModelSpec, catalog: Catalog) -> str:
    problems = []
    for step in graph.steps:
        if not (versions := catalog[step].versions if step in catalog else {}):
            problems.append(f"its step {step!r} is not loaded")
        elif not all(one.model.is_ready for one in versions.values()):
            problems.append(f"its step {step!r} is not ready")
    return "; ".join(problems)
