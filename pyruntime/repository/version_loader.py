"""Loads the versions of one model into workers: tries GPUs, auto-completes, and builds a scheduler.

The result does not serve until `lifecycle` switches to it.
"""

import functools
import importlib.metadata
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pyruntime.common.tasks import all_or_none, off_loop
from pyruntime.config.errors import ConfigError, DeferredCheck, at, choices, closest, refuse
from pyruntime.config.read import from_dict, to_dict
from pyruntime.config.schema import ModelConfig, parameters_of
from pyruntime.config.validation import finish_config
from pyruntime.ipc.control import Start
from pyruntime.options.fields import RepositoryOptions
from pyruntime.repository import core_models
from pyruntime.repository.loaded_version import LoadedVersion, Versions
from pyruntime.repository.model_spec import ModelSpec
from pyruntime.repository.placement import runs_on_threads
from pyruntime.repository.sources.model_source import Scratch
from pyruntime.repository.sources.snapshots import Snapshot
from pyruntime.supervisor import environments
from pyruntime.supervisor.hosts import Host
from pyruntime.supervisor.instance_threads import InstanceThreads
from pyruntime.supervisor.instances import Instances, configs_to_try, missing_gpus, placements
from pyruntime.supervisor.launch import WorkerError
from pyruntime.supervisor.runtime import Runtime

log = logging.getLogger("pyruntime")

LOAD_ERRORS = (ConfigError, WorkerError, OSError)

_DEFAULT_MAX_BATCH_SIZE = 4  # Triton's


@dataclass(frozen=True)
class VersionLoader:
    runtime: Runtime
    options: RepositoryOptions
    scratch: Scratch
    spec: ModelSpec
    host: Host | None = None  # a process to share with other models
    _started: list[Instances] = field(default_factory=list)  # to stop if the load fails

    async def load(self, serving: Versions) -> Versions:
        """Those of the `serving` versions that have not changed are reused. Raises LOAD_ERRORS."""
        spec = self.spec
        versions = {
            number: old
            for number in spec.versions
            if (old := serving.get(number))
            and old.model.is_ready
            and old.spec.identity(number) == spec.identity(number)
        }
        if numbers := [number for number in spec.versions if number not in versions]:
            began = time.monotonic()
            versions |= await self._load_new(numbers)
            listed = ", ".join(map(str, numbers))
            log.info("loaded %r version %s in %.2f s", spec.name, listed, time.monotonic() - began)
        return dict(sorted(versions.items()))

    async def _load_new(self, numbers: Sequence[int]) -> Versions:
        runtime, folder, config = self.runtime, self.spec.files.folder, self.spec.config
        assert config is not None
        refuse(folder, backend_problems(config.backend))
        refuse(folder, missing_gpus(config, runtime))
        snapshots = {
            number: await off_loop(Snapshot, self.spec.files, number, self.scratch)
            for number in numbers
        }
        try:
            loaded = await all_or_none(self._start_on_gpu_or_cpu(*one) for one in snapshots.items())
            for one in loaded:
                one.snapshot = snapshots[one.model.version]
                await off_loop(one.snapshot.exclude_written_files)
                core_models.add_labels_and_cache(runtime.engine, one.model, one.config, folder)
        except BaseException:
            await all_or_none(one.stop() for one in self._started)
            raise
        finally:
            self._started.clear()
        return dict(zip(numbers, loaded, strict=True))

    async def _start_on_gpu_or_cpu(self, number: int, snapshot: Snapshot) -> LoadedVersion:
        spec, gpus, options = self.spec, self.runtime.gpu_count, self.options
        *on_gpus, last = configs_to_try(spec.config, spec.auto_groups, gpus, options.auto_uses_gpus)
        for config in on_gpus:
            try:
                return await self._start(number, snapshot, config)
            except WorkerError as error:
                log.warning(
                    "model %r did not load on a GPU, so KIND_AUTO now tries the CPU; KIND_CPU "
                    "would skip the attempt: %s",
                    spec.name,
                    error,
                )
        is_shared = self.host is not None and not self.host.has_crashed
        try:
            return await self._start(number, snapshot, last)
        except WorkerError:
            if not (is_shared and self.host and self.host.has_crashed):
                raise
        log.warning("the process that %r shared has crashed, so it loads on its own", spec.name)
        return await self._start(number, snapshot, last)

    def _instances(self, number: int, snapshot: Snapshot, config: ModelConfig) -> Instances:
        spec, backend = self.spec, installed_backends()[config.backend]
        start = start_message(self.options, backend, config, number, spec.files.folder)
        environment = parameters_of(config).get(environments.PARAMETER, "")
        find_folder = functools.partial(off_loop, snapshot.folder)
        if not runs_on_threads(spec, config):
            return Instances(self.runtime, start, environment, find_folder)
        host = self.host if self.host and not self.host.has_crashed else None
        new_scratch = functools.partial(self.scratch.new_files, spec.name, spec.files.label, {})
        return InstanceThreads(self.runtime, start, environment, find_folder, host, new_scratch)

    async def _start(self, number: int, snapshot: Snapshot, config: ModelConfig) -> LoadedVersion:
        """Completes the configuration on a first worker, and then loads every instance."""
        began, folder = time.monotonic(), self.spec.files.folder
        self._started.append(instances := self._instances(number, snapshot, config))
        workers = instances.workers.values()
        first = await instances.start_worker(placements(config)[0])
        try:
            if self.options.completes_configs:
                config = from_dict(await first.complete(to_dict(config)))
            finish_config(config, folder)
            scheduler = await core_models.scheduler(self.runtime.engine, config, number, folder)
            await instances.load(config, scheduler, first)
        except BaseException:
            if first not in workers:  # one that has loaded is stopped gracefully, by the caller
                first.kill()
            raise
        if all(worker.takes_device_inputs for worker in workers):
            scheduler.take_device_tensors()
        version = LoadedVersion(self.spec, config, scheduler, instances)
        version.load_seconds = time.monotonic() - began
        version.memory_bytes = instances.memory_bytes()
        return version


def start_message(
    options: RepositoryOptions, backend_class: str, config: ModelConfig, number: int, folder: Path
) -> Start:
    """`Instances` fills in the instance's name and device."""
    sizes = options.default_max_batch_sizes
    return Start(
        backend=backend_class,
        model_name=config.name,
        version=number,
        model_folder=str(folder),
        instance_name="",
        default_max_batch_size=sizes.get(config.backend, sizes.get("", _DEFAULT_MAX_BATCH_SIZE)),
        device=None,
    )


@functools.cache
def installed_backends() -> dict[str, str]:
    """Each backend's class, as "module:Class", by name."""
    entries = importlib.metadata.entry_points(group="pyruntime.backends")
    return {entry.name: entry.value for entry in entries}


def backend_problems(name: str) -> Iterator[str]:
    if name and name not in installed_backends():
        installed_backends.cache_clear()  # it may have been installed since
    installed = installed_backends()
    if name and name not in installed:
        is_misspelt = closest(name, installed, likeness=0.8)
        problem = f"there is no backend {name!r} in pyruntime; {choices(name, installed)}"
        yield at(problem, "backend", deferral=None if is_misspelt else DeferredCheck.MACHINE)
