"""Builds the routers of a graph, in any dialect, and binds them to the steps that are serving."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pyruntime import _core
from pyruntime.config.errors import ConfigError, refuse
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir, steps
from pyruntime.graphs.definition import Definition, Scope
from pyruntime.graphs.ensemble import fusion
from pyruntime.graphs.ensemble.compiler import compile_ensemble, failed_steps
from pyruntime.graphs.feeders import Feeders
from pyruntime.graphs.steps import Models
from pyruntime.options import Options
from pyruntime.repository import lowering
from pyruntime.repository.catalog import Version
from pyruntime.repository.equipment import equip, labels_of
from pyruntime.repository.fused_steps import Fusions
from pyruntime.repository.loaded_version import LoadedVersion, Versions, configs_in
from pyruntime.repository.model_spec import ModelSpec, copy_of


class GraphBuilder:
    def __init__(self, engine: _core.Engine, options: Options, fusions: Fusions) -> None:
        self.listed: Mapping[str, Definition] = {}  # in the manifests, when they were last read
        self._engine = engine
        self._options = options
        self._fusions = fusions
        self.feeders = Feeders(self._lower)

    def rehearse(
        self,
        draft: ModelSpec,
        models: Models,
        failed: Collection[str],
        graphs: Mapping[str, ModelSpec],
    ) -> ModelConfig:
        """The configuration that `build` would give it, with no effect. Raises ConfigError."""
        config, graph = self._compile(draft, Scope(models, {}), failed, graphs)
        labels_of(config, draft.files.folder)
        if chosen := self._options.repository.fused_steps.get(draft.name):
            fusion.chosen_runs(draft.config, graph, models, chosen)
        return config

    def build(
        self,
        draft: ModelSpec,
        numbers: Sequence[int],
        served: Mapping[str, Versions],
        failed: Collection[str],
        graphs: Mapping[str, ModelSpec],
        listeners: Sequence[ModelSpec],
    ) -> Versions:
        """`graphs` are all that are wanted, and it feeds the `listeners`. Raises ConfigError."""
        fed = [one.definition for one in listeners if one.definition]
        models = configs_in(served)
        scope = Scope(models, {}, fed, self.feeders)
        config, graph = self._compile(draft, scope, failed, graphs)
        bound = {one for step in draft.steps for one in served[step].values()}
        versions = {}
        with self._fusions.binding(draft, graph, served) as (graph, fused):
            for number in numbers:
                router = self._lower(config, number, graph)
                router.bind_steps()
                equip(self._engine, router, config, draft.files.folder)
                version = Version(config, router, definition=draft.definition, graph=graph)
                version.fused = [one.version for one in fused]
                versions[number] = LoadedVersion(version, draft, steps=bound.union(fused))
                versions[number].is_kept = number not in draft.versions
        return versions

    def _compile(
        self,
        draft: ModelSpec,
        scope: Scope,
        failed: Collection[str],
        graphs: Mapping[str, ModelSpec],
    ) -> tuple[ModelConfig, ir.Graph]:
        """It fills in the scope's definitions."""
        draft.refuse_cycle({name: one.steps for name, one in graphs.items()})
        if definition := draft.definition:
            if problems := "\n".join(steps.problems(definition, scope.models, failed)):
                raise ConfigError(problems)
            wanted = {name: one.definition for name, one in graphs.items() if one.definition}
            definitions = {**self.listed, **wanted, draft.name: definition}
            return definition.compile(replace(scope, definitions=definitions))
        config, folder = copy_of(draft.config), draft.files.folder
        refuse(folder, failed_steps(config, failed))
        return config, compile_ensemble(config, folder, scope.models)

    def _lower(self, config: ModelConfig, version: int, graph: ir.Graph) -> _core.GraphScheduler:
        return lowering.router(self._engine, config, version, graph)
