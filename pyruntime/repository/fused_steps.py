"""Loads the workers that each run several steps of an ensemble, for --fuse-steps.

A graph is built without yielding to the loop, but workers take a while to load. So an ensemble is
first built on its steps' own workers, and again once the fused ones are up. Those are stopped when
no serving graph is bound to them.
"""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from pyruntime.common.tasks import all_or_none, off_loop
from pyruntime.config.errors import ConfigError
from pyruntime.config.read import to_dict
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir
from pyruntime.graphs.ensemble.fusion import FusedGroup, chosen_groups, with_fused
from pyruntime.graphs.steps import Models
from pyruntime.ipc.control import STEPS_PARAMETER, StepPlan
from pyruntime.options.fields import RepositoryOptions
from pyruntime.repository import core_models
from pyruntime.repository.catalog import Catalog
from pyruntime.repository.loaded_version import LoadedVersion
from pyruntime.repository.model_spec import ModelSpec
from pyruntime.repository.version_loader import LOAD_ERRORS, installed_backends, start_message
from pyruntime.supervisor.instances import Instances, placements
from pyruntime.supervisor.runtime import Runtime

log = logging.getLogger("pyruntime")

_BACKEND = "pyruntime.worker.fused:FusedBackend"


def fused_groups(
    spec: ModelSpec, graph: ir.Graph, models: Models, options: RepositoryOptions
) -> list[FusedGroup]:
    """The steps of a compiled graph that --fuse-steps names. Raises ConfigError."""
    chosen = options.fused_steps.get(spec.name)
    return chosen_groups(spec.config, graph, models, chosen) if chosen else []


class _Key(NamedTuple):
    ensemble: str
    group: FusedGroup
    steps: tuple[LoadedVersion, ...]


class FusedSteps:
    def __init__(self, runtime: Runtime, options: RepositoryOptions) -> None:
        self._runtime = runtime
        self._options = options
        self._wanted: dict[_Key, ModelSpec] = {}  # not yet begun; each with its ensemble's spec
        self._loading: set[_Key] = set()
        self._loaded: dict[_Key, LoadedVersion] = {}
        self._failures: dict[_Key, str] = {}

    @contextlib.contextmanager
    def binding(
        self, spec: ModelSpec, graph: ir.Graph, models: Models, catalog: Catalog
    ) -> Iterator[tuple[ir.Graph, list[LoadedVersion]]]:
        """Yields the graph, rewritten to call the loaded groups, and those. Raises ConfigError.

        Meanwhile they are published for the graph to bind to, under names that no model can have.
        """
        ready = {}
        for group in fused_groups(spec, graph, models, self._options):
            steps = tuple(catalog[call.model].versions[call.version] for call in group.calls)
            key = _Key(spec.name, group, steps)
            if key in self._failures:
                raise ConfigError(self._failures[key])
            if key in self._loaded:
                ready[f"{spec.name}/{group.label}"] = key
            elif key not in self._loading:
                self._wanted[key] = spec
        if ready:
            graph = with_fused(graph, {key.group: name for name, key in ready.items()})
        for name, key in ready.items():
            self._runtime.engine.publish(name, [self._loaded[key].model])
        try:
            yield graph, [self._loaded[key] for key in ready.values()]
        finally:
            for name in ready:
                self._runtime.engine.publish(name, [])

    async def load_wanted(
        self, rebuild: Callable[[str], None], were_serving: Collection[str]
    ) -> dict[str, str]:
        """Loads the missing groups, and rebuilds their ensembles. Returns the failures.

        After a failure, an ensemble that was already serving goes on with its steps' own workers.
        """
        wanted, self._wanted = self._wanted, {}
        self._loading.update(wanted)
        failures: dict[str, str] = {}

        async def load(key: _Key, spec: ModelSpec) -> None:
            try:
                self._loaded[key] = await self._load(key, spec)
            except LOAD_ERRORS as error:
                why = f"--fuse-steps={key.ensemble}: {key.group.label!r} did not load: {error}"
                failures[key.ensemble] = why
                if key.ensemble in were_serving:
                    log.error("%s; the steps run in their own workers", why)
                    return
                self._failures[key] = why
            finally:
                self._loading.remove(key)
            rebuild(key.ensemble)
            self._failures.pop(key, None)  # the next load tries again

        await all_or_none(load(*one) for one in wanted.items())
        return failures

    def take_unbound(self, is_serving: Callable[[str], bool]) -> list[LoadedVersion]:
        """Forgets the groups that no serving ensemble needs, and returns the loaded ones."""
        self._wanted = {
            key: spec
            for key, spec in self._wanted.items()
            if is_serving(key.ensemble) and not any(one.is_retired for one in key.steps)
        }
        return [
            self._loaded.pop(key)
            for key, one in list(self._loaded.items())
            if all(graph.is_retired for graph in one.callers)
        ]

    async def _load(self, key: _Key, spec: ModelSpec) -> LoadedVersion:
        engine, config = self._runtime.engine, _config(key)

        async def find_folder() -> Path:
            """Writes each step's folder into the configuration, and returns the last one."""
            folders = [await off_loop(one.snapshot.folder) for one in key.steps if one.snapshot]
            plans = [_plan(key, index, folder) for index, folder in enumerate(folders)]
            config.parameters[STEPS_PARAMETER].string_value = json.dumps(plans)
            return folders[-1]

        folder = await find_folder()
        scheduler = await core_models.scheduler(engine, config, 1, folder)
        core_models.add_labels_and_cache(engine, scheduler, config, folder)
        start = start_message(self._options, _BACKEND, config, 1, folder)
        instances = Instances(self._runtime, start, "", find_folder)
        await instances.load(config, scheduler)
        log.info("fused the steps %r of ensemble %r", key.group.label, key.ensemble)
        return LoadedVersion(spec, config, scheduler, instances)


def _config(key: _Key) -> ModelConfig:
    """A fused model has the first step's inputs and queue, and the last one's outputs."""
    name, first, last = key.group.label, key.steps[0].config, key.steps[-1].config
    config = ModelConfig(
        name=name, max_batch_size=first.max_batch_size, input=first.input, output=last.output
    )
    if first.HasField("dynamic_batching"):
        config.dynamic_batching.CopyFrom(first.dynamic_batching)
    instances = config.instance_group.add(name=name)
    instances.kind = instances.KIND_CPU
    instances.count = min(len(placements(one.config)) for one in key.steps)
    return config


def _plan(key: _Key, index: int, folder: Path) -> StepPlan:
    call, config, wires = key.group.calls[index], key.steps[index].config, key.group.wires
    last_uses = {wire[:2]: (step, wire) for step, into in enumerate(wires) for wire in into}
    input_specs, output_specs = core_models.tensor_specs(config)
    return StepPlan(
        label=call.label,
        backend=installed_backends()[config.backend],
        model_name=call.model,
        version=call.version,
        model_folder=str(folder),
        instance_names=[placement.name for placement in placements(config)],
        config=to_dict(config),
        input_specs=input_specs,
        output_specs=output_specs,
        inputs=[(*wire, last_uses[wire[:2]] == (index, wire)) for wire in wires[index]],
        outputs=list(call.outputs),
    )
