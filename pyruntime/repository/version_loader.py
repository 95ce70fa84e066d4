"""Loads the versions of one model into workers: tries GPUs, auto-completes, and builds a scheduler.

The result does not serve until `lifecycle` switches to it.
"""

import functools
import importlib.metadata
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
from pyruntime.repository.sources.model_source import Scratch
from pyruntime.repository.sources.snapshots import Snapshot
from pyruntime.supervisor import environments
from pyruntime.supervisor.instances import Instances, configs_to_try, missing_gpus, placements
from pyruntime.supervisor.runtime import Runtime
from pyruntime.supervisor.worker import WorkerError

log = logging.getLogger("pyruntime")

LOAD_ERRORS = (ConfigError, WorkerError, OSError)

_DEFAULT_MAX_BATCH_SIZE = 4  # Triton's


@dataclass(frozen=True)
class VersionLoader:
    runtime: Runtime
    options: RepositoryOptions
    scratch: Scratch
    spec: ModelSpec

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
        backend = installed_backends()[config.backend]
        environment = parameters_of(config).get(environments.PARAMETER, "")
        snapshots, instances = {}, {}
        for number in numbers:
            snapshots[number] = await off_loop(Snapshot, self.spec.files, number, self.scratch)
            start = start_message(self.options, backend, config, number, folder)
            find_folder = functools.partial(off_loop, snapshots[number].folder)
            instances[number] = Instances(runtime, start, environment, find_folder)
        try:
            loaded = await all_or_none(self._start_on_gpu_or_cpu(*one) for one in instances.items())
            for one in loaded:
                one.snapshot = snapshots[one.model.version]
                await off_loop(one.snapshot.exclude_written_files)
                core_models.add_labels_and_cache(runtime.engine, one.model, one.config, folder)
        except BaseException:
            await all_or_none(one.stop() for one in instances.values())
            raise
        return dict(zip(numbers, loaded, strict=True))

    async def _start_on_gpu_or_cpu(self, number: int, instances: Instances) -> LoadedVersion:
        spec, gpus, options = self.spec, self.runtime.gpu_count, self.options
        *on_gpus, last = configs_to_try(spec.config, spec.auto_groups, gpus, options.auto_uses_gpus)
        for config in on_gpus:
            try:
                return await self._start(number, instances, config)
            except WorkerError as error:
                log.warning(
                    "model %r did not load on a GPU, so KIND_AUTO now tries the CPU; KIND_CPU "
                    "would skip the attempt: %s",
                    spec.name,
                    error,
                )
        return await self._start(number, instances, last)

    async def _start(self, number: int, instances: Instances, config: ModelConfig) -> LoadedVersion:
        """Completes the configuration on a first worker, and then loads every instance."""
        began, folder = time.monotonic(), self.spec.files.folder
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
                first.process.kill()
            raise
        if all(worker.takes_device_inputs for worker in workers):
            scheduler.take_device_tensors()
        version = LoadedVersion(self.spec, config, scheduler, instances)
        version.load_seconds = time.monotonic() - began
        version.memory_bytes = sum(worker.process.heap_bytes() for worker in workers)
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
