"""Loads a repository's models, all at once, except that an ensemble waits for its steps."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping
from pathlib import Path

from pyruntime.config.check import finish_config
from pyruntime.config.errors import ConfigError, refuse
from pyruntime.config.read import read_config
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs.ensemble import compile_ensemble, step_models
from pyruntime.repository import lowering
from pyruntime.repository.catalog import Catalog, Entry, State, Version
from pyruntime.repository.instances import Instances
from pyruntime.repository.layout import model_folders, select_versions
from pyruntime.repository.runtime import Runtime
from pyruntime.repository.tasks import all_or_none
from pyruntime.repository.worker import WorkerError

log = logging.getLogger("pyruntime")


class Repository:
    def __init__(self, runtime: Runtime, root: Path) -> None:
        self.catalog: Catalog = {}
        self._runtime = runtime
        self._root = root.absolute()
        self._instances: dict[str, list[Instances]] = {}

    async def load(self) -> None:
        """A model that fails is marked so in the catalog, and the others still load."""
        configs = {}
        for folder in model_folders(self._root):
            entry = self.catalog[folder.name] = Entry(folder.name)
            try:
                configs[folder.name] = _read(folder)
            except ConfigError as error:
                entry.state, entry.reason = State.UNAVAILABLE, str(error)
        settled = {name: asyncio.Event() for name in configs}

        async def load_one(name: str) -> None:
            entry = self.catalog[name]
            try:
                _refuse_cycle(self._root / name, configs)
                for step in step_models(configs[name]):
                    if step in settled:
                        await settled[step].wait()
                entry.versions = await self._load_versions(configs[name], self._root / name)
            except (ConfigError, WorkerError) as error:
                entry.state, entry.reason = State.UNAVAILABLE, str(error)
                await self._stop_workers(name)
            else:
                self._runtime.engine.publish(name, [one.model for one in entry.versions.values()])
                entry.state = State.READY
            settled[name].set()

        await all_or_none(map(load_one, configs))

    async def unload(self) -> None:
        for entry in self.catalog.values():
            if entry.state is State.READY:
                self._runtime.engine.publish(entry.name, [])
                entry.state, entry.reason, entry.versions = State.UNAVAILABLE, "unloaded", {}
        await all_or_none(map(self._stop_workers, list(self._instances)))

    async def _load_versions(self, config: ModelConfig, folder: Path) -> dict[int, Version]:
        numbers = select_versions(config, folder)
        if config.HasField("ensemble_scheduling"):
            return self._load_ensemble(config, folder, numbers)
        groups = [Instances(self._runtime, folder, number, config.backend) for number in numbers]
        self._instances[config.name] = groups
        await all_or_none(group.load(config) for group in groups)
        return {number: group.version for number, group in zip(numbers, groups, strict=True)}

    def _load_ensemble(
        self, config: ModelConfig, folder: Path, numbers: list[int]
    ) -> dict[int, Version]:
        steps = (self.catalog.get(name) for name in step_models(config))
        failed = [step.name for step in steps if step and step.state is not State.READY]
        refuse(folder, (f"the model of step {name!r} failed to load" for name in failed))
        loaded = {
            entry.name: {number: version.config for number, version in entry.versions.items()}
            for entry in self.catalog.values()
        }
        graph = compile_ensemble(config, folder, loaded)
        engine = self._runtime.engine
        return {n: Version(config, lowering.router(engine, config, n, graph)) for n in numbers}

    async def _stop_workers(self, name: str) -> None:
        await all_or_none(group.unload() for group in self._instances.pop(name, ()))


def _read(folder: Path) -> ModelConfig:
    config = read_config(folder)
    for warning in finish_config(config, folder):
        log.warning("%s", warning)
    return config


def _refuse_cycle(folder: Path, configs: Mapping[str, ModelConfig]) -> None:
    """Raise if the ensemble in `folder` is a step of itself, however deep."""
    paths = [[folder.name]]
    seen = set()
    for path in paths:
        for step in step_models(configs[path[-1]]):
            if step == folder.name:
                cycle = " -> ".join(map(repr, [*path, step]))
                refuse(folder, [f"ensembles call each other in a cycle: {cycle}"])
            if step in configs and step not in seen:
                seen.add(step)
                paths.append([*path, step])
