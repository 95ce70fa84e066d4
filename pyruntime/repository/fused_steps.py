"""Keeps fused workers for the ensembles of --fuse-steps.

A graph is built in one step on the loop, and workers take a while to load. So an ensemble is first
built on its steps' own workers, and again once the fused ones are up. Those go when no graph that
is serving is bound to them.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from pyruntime.config.errors import ConfigError
from pyruntime.graphs import ir
from pyruntime.graphs.ensemble import fusion
from pyruntime.options import RepositoryOptions
from pyruntime.repository.loaded_version import LoadedVersion, Versions, configs_in
from pyruntime.repository.model_spec import ModelSpec
from pyruntime.repository.runtime import Runtime
from pyruntime.repository.tasks import all_or_none
from pyruntime.supervisor.fused_instances import FusedInstances
from pyruntime.supervisor.worker import WorkerError

if TYPE_CHECKING:
    from pyruntime.repository.lifecycle import ModelLifecycle

log = logging.getLogger("pyruntime")


class _Key(NamedTuple):
    ensemble: str
    run: fusion.Run
    steps: tuple[LoadedVersion, ...]


class Fusions:
    def __init__(self, runtime: Runtime, options: RepositoryOptions) -> None:
        self._runtime = runtime
        self._options = options
        self._wanted: dict[_Key, ModelSpec] = {}  # and not yet begun
        self._loading: set[_Key] = set()
        self._loaded: dict[_Key, LoadedVersion] = {}
        self._failures: dict[_Key, str] = {}

    @contextlib.contextmanager
    def binding(
        self, draft: ModelSpec, graph: ir.Graph, served: Mapping[str, Versions]
    ) -> Iterator[tuple[ir.Graph, list[LoadedVersion]]]:
        """The graph with the runs that are up, and their models. Raises ConfigError.

        A router that is bound meanwhile finds those, by a name that no model's folder can have.
        """
        ready = {}
        for key in self._keys(draft, graph, served):
            if key in self._failures:
                raise ConfigError(self._failures[key])
            if key in self._loaded:
                ready[f"{draft.name}/{key.run.label}"] = key
            elif key not in self._loading:
                self._wanted[key] = draft
        if ready:
            graph = fusion.with_fused(graph, {key.run: name for name, key in ready.items()})
        for name, key in ready.items():
            self._runtime.engine.publish(name, [self._loaded[key].version.model])
        try:
            yield graph, [self._loaded[key] for key in ready.values()]
        finally:
            for name in ready:
                self._runtime.engine.publish(name, [])

    async def load_wanted(
        self, lifecycle: ModelLifecycle, spared: Collection[str]
    ) -> dict[str, str]:
        """Returns the ensembles that have failed for it, and why.

        The `spared` ones go on serving, on their steps' own workers.
        """
        wanted, self._wanted = self._wanted, {}
        self._loading.update(wanted)
        failures: dict[str, str] = {}

        async def load(key: _Key, draft: ModelSpec) -> None:
            try:
                self._loaded[key] = await self._load(key, draft)
            except (ConfigError, OSError, WorkerError) as error:
                why = f"--fuse-steps={key.ensemble}: {key.run.label!r} did not load: {error}"
                failures[key.ensemble] = why
                if key.ensemble in spared:
                    log.error("%s; the steps run in their own workers", why)
                    return
                self._failures[key] = why
            finally:
                self._loading.remove(key)
            lifecycle.rebuild(key.ensemble)
            self._failures.pop(key, None)  # the next load tries again

        await all_or_none(load(*one) for one in wanted.items())
        return failures

    def retire_unbound(self, lifecycle: ModelLifecycle) -> None:
        for key, one in list(self._loaded.items()):
            if all(graph.is_retired for graph in one.callers):
                lifecycle.retire(self._loaded.pop(key))
        self._wanted = {
            key: draft
            for key, draft in self._wanted.items()
            if key.ensemble in lifecycle.served and not any(one.is_retired for one in key.steps)
        }

    def _keys(
        self, draft: ModelSpec, graph: ir.Graph, served: Mapping[str, Versions]
    ) -> list[_Key]:
        if not (chosen := self._options.fused_steps.get(draft.name)):
            return []
        return [
            _Key(draft.name, run, tuple(served[call.model][call.version] for call in run.calls))
            for run in fusion.chosen_runs(draft.config, graph, configs_in(served), chosen)
        ]

    async def _load(self, key: _Key, draft: ModelSpec) -> LoadedVersion:
        instances = FusedInstances(self._runtime, self._options, key.run, key.steps)
        try:
            await instances.load()
        except BaseException:
            await instances.unload()
            raise
        log.info("fused the steps %r of ensemble %r", key.run.label, key.ensemble)
        return LoadedVersion(instances.version, draft, instances)
