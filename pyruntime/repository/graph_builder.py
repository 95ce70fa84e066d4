"""Compiles a graph of any dialect, and builds its schedulers, bound to the steps that are serving.

`compile_graph` and `fused_groups` have no effect, so a dry run and `pyruntime check` use them too.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from functools import partial

from pyruntime.config.errors import ConfigError, refuse
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir, steps
from pyruntime.graphs.definition import Definition, Feeders, Scope
from pyruntime.graphs.ensemble.compiler import compile_ensemble, failed_steps
from pyruntime.graphs.ensemble.fusion import FusedGroup, chosen_groups
from pyruntime.options.fields import RepositoryOptions
from pyruntime.repository import core_models
from pyruntime.repository.catalog import Catalog, serving_configs
from pyruntime.repository.dependencies import steps_of
from pyruntime.repository.fused_steps import FusedSteps
from pyruntime.repository.loaded_version import LoadedVersion, Versions
from pyruntime.repository.model_spec import ModelSpec
from pyruntime.supervisor.runtime import Runtime


def compile_graph(
    spec: ModelSpec, scope: Scope, failed: Collection[str] = ()
) -> tuple[ModelConfig, ir.Graph]:
    """`failed` are the models that did not load. Raises ConfigError."""
    if spec.definition:
        if problems := "\n".join(spec.definition.step_problems(scope.models, failed)):
            raise ConfigError(problems)
        return spec.definition.compile(scope)
    config, folder = deepcopy(spec.config), spec.files.folder
    refuse(folder, failed_steps(config, failed))
    return config, compile_ensemble(config, folder, scope.models)


def fused_groups(
    spec: ModelSpec, graph: ir.Graph, models: steps.Models, options: RepositoryOptions
) -> list[FusedGroup]:
    """The steps of a compiled graph that --fuse-steps names. Raises ConfigError."""
    chosen = options.fused_steps.get(spec.name)
    return chosen_groups(spec.config, graph, models, chosen) if chosen else []


class GraphBuilder:
    """In its methods, `graphs` are all the graphs that are meant to serve."""

    def __init__(self, runtime: Runtime, options: RepositoryOptions) -> None:
        self.listed: Mapping[str, Definition] = {}  # in the manifests, when they were last read
        self.fused_steps = FusedSteps(runtime, options)
        self.feeders = Feeders(partial(core_models.graph_scheduler, runtime.engine))
        self._engine = runtime.engine
        self._options = options

    def dry_run(
        self,
        spec: ModelSpec,
        models: steps.Models,
        failed: Collection[str],
        graphs: Mapping[str, ModelSpec],
    ) -> ModelConfig:
        """The configuration that `build` would give it, with no effect. Raises ConfigError."""
        spec.refuse_cycle(steps_of(graphs))
        config, graph = compile_graph(spec, Scope(models, self._definitions(spec, graphs)), failed)
        core_models.labels_of(config, spec.files.folder)
        fused_groups(spec, graph, models, self._options)
        return config

    def build(
        self,
        spec: ModelSpec,
        numbers: Sequence[int],
        catalog: Catalog,
        graphs: Mapping[str, ModelSpec],
        listeners: Sequence[ModelSpec],
    ) -> Versions:
        """`listeners` are the graphs that it feeds. Raises ConfigError."""
        spec.refuse_cycle(steps_of(graphs))
        models = serving_configs(catalog)
        fed = [one.definition for one in listeners if one.definition]
        scope = Scope(models, self._definitions(spec, graphs), fed, self.feeders)
        config, graph = compile_graph(spec, scope, failed=catalog.keys() - models.keys())
        groups = fused_groups(spec, graph, models, self._options)
        bound = {one for step in spec.steps for one in catalog[step].versions.values()}
        versions = {}
        with self.fused_steps.binding(spec, graph, groups, catalog) as (graph, fused):
            for number in numbers:
                model = core_models.graph_scheduler(self._engine, config, number, graph)
                model.bind_steps()
                core_models.add_labels_and_cache(self._engine, model, config, spec.files.folder)
                versions[number] = LoadedVersion(
                    spec, config, model, graph=graph, steps=bound.union(fused), fused=fused
                )
        return versions

    def _definitions(
        self, spec: ModelSpec, graphs: Mapping[str, ModelSpec]
    ) -> dict[str, Definition]:
        wanted = {one.name: one.definition for one in (*graphs.values(), spec) if one.definition}
        return {**self.listed, **wanted}
