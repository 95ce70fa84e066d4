"""What the server says about itself and its models, whichever protocol asks.

Answers are shaped as the protocol's JSON, whose keys are also the fields of its gRPC messages. A
refusal is a `_core.Error`. Inference needs nothing from here but `engine`.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from pyruntime import _core
from pyruntime._core import Code, Error
from pyruntime.config.schema import Message, ModelConfig
from pyruntime.options import Options
from pyruntime.repository.catalog import Catalog, Entry, State, Version
from pyruntime.repository.overrides import FILE_PREFIX
from pyruntime.repository.repository import Repository
from pyruntime.repository.runtime import Runtime

Json = dict[str, Any]

_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "logging",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "statistics",
)
_COMPUTE_PHASES = ("compute_input", "compute_infer", "compute_output")


class Service:
    """A `version` is text, as the protocol has it. An empty one means the latest."""

    def __init__(self, options: Options, runtime: Runtime, repository: Repository) -> None:
        self.engine = runtime.engine
        self.model_metrics = runtime.model_metrics
        self._readiness = runtime.readiness
        self._options = options
        self._repository = repository
        self.regions: _core.SharedRegions | None = _core.SharedRegions()  # None if not allowed

    @property
    def repository(self) -> Repository:
        return self._repository

    def for_endpoint(self, is_loopback: bool) -> Service:
        """The same service, but without clients' shared memory if the endpoint may not offer it."""
        is_allowed = self._options.allows_client_shm
        if is_loopback if is_allowed is None else is_allowed:
            return self
        restricted = copy.copy(self)
        restricted.regions = None
        return restricted

    @property
    def catalog(self) -> Catalog:
        return self._repository.catalog

    async def is_ready(self) -> bool:
        if not self._options.has_strict_readiness:
            return True
        entries = self.catalog.values()
        return all(entry.state is State.READY for entry in entries) and await self._readiness.check(
            {one.model for entry in entries for one in entry.versions.values()}
        )

    async def is_model_ready(self, name: str, version: str) -> bool:
        return await self._readiness.check_model(name, version)

    def server_metadata(self) -> Json:
        version = metadata.version("pyruntime")
        extensions = _EXTENSIONS + (() if self.regions is None else ("system_shared_memory",))
        return {"name": self._options.server_id, "version": version, "extensions": extensions}

    def model_config(self, name: str, version: str) -> ModelConfig:
        number = self.engine.find(name, version).version
        return self.catalog[name].versions[number].config

    def model_metadata(self, name: str, version: str) -> Json:
        config = self.model_config(name, version)
        numbers = [int(version)] if version else sorted(self.catalog[name].versions)
        return {
            "name": name,
            "versions": [str(number) for number in numbers],
            "platform": config.platform or config.backend,
            "inputs": [_tensor_metadata(tensor, config) for tensor in config.input],
            "outputs": [_tensor_metadata(tensor, config) for tensor in config.output],
        }

    def statistics(self, name: str, version: str) -> Json:
        """An empty name means every model, and an empty version every version."""
        if not name:
            models = [one.model for entry in self._entries() for one in _versions(entry)]
        elif name not in self.catalog or not self.catalog[name].versions:
            raise Error(Code.INVALID_ARGUMENT, f"requested model '{name}' is not available")
        else:
            served = [one.model for one in _versions(self.catalog[name])]
            models = [model for model in served if version in ("", str(model.version))]
            if not models:
                raise Error(
                    Code.INVALID_ARGUMENT,
                    f"requested model version is not available for model '{name}': "
                    f"found '{version}', expected one of {[model.version for model in served]}",
                )
        return {"model_stats": [_model_statistics(model) for model in models]}

    async def repository_index(self, only_ready: bool) -> list[Json]:
        rows = await self._repository.index()
        return [row for row in rows if not only_ready or row.get("state") == State.READY.value]

    async def load_model(self, name: str, parameters: Mapping[str, object]) -> None:
        self._repository.require_control()
        config, files = None, {}
        for key, value in parameters.items():
            if key == "config" and isinstance(value, str):
                config = value
            elif key.startswith(FILE_PREFIX) and isinstance(value, bytes):
                files[key] = value
            else:
                raise Error(
                    Code.INVALID_ARGUMENT,
                    f"failed to load {name[:200]!r}: found the parameter {key[:200]!r}, of type "
                    f"{type(value).__name__}; expected 'config' as a string, "
                    f"or '{FILE_PREFIX}PATH' as bytes",
                )
        await self._repository.load_model(name, config, files)

    async def unload_model(self, name: str, parameters: Mapping[str, object]) -> None:
        if not isinstance(dependents := parameters.get("unload_dependents", False), bool):
            raise Error(Code.INVALID_ARGUMENT, "unload_dependents must be true or false")
        await self._repository.unload_model(name, dependents)

    def _entries(self) -> list[Entry]:
        return [self.catalog[name] for name in sorted(self.catalog)]


def _versions(entry: Entry) -> list[Version]:
    return [entry.versions[number] for number in sorted(entry.versions)]


def _tensor_metadata(tensor: Message, config: ModelConfig) -> Json:
    datatypes = tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
    datatype = datatypes[tensor.data_type].name.removeprefix("TYPE_")
    return {
        "name": tensor.name,
        "datatype": "BYTES" if datatype == "STRING" else datatype,
        "shape": [-1, *tensor.dims] if config.max_batch_size else [*tensor.dims],
    }


def _model_statistics(model: _core.Model) -> Json:
    counts = model.statistics
    last_ns = counts.last_inference_ns
    epoch_ns = last_ns and last_ns + time.time_ns() - time.monotonic_ns()
    return {
        "name": model.name,
        "version": str(model.version),
        "last_inference": epoch_ns // 1_000_000,
        "inference_count": counts.inference_count,
        "execution_count": counts.execution_count,
        "inference_stats": {
            **_tallies(counts, "success", "fail", "queue", *_COMPUTE_PHASES),
            **_tallies(counts, "cache_hit", "cache_miss"),
        },
        "response_stats": {},
        "batch_stats": [
            {"batch_size": size, **_tallies(batch, *_COMPUTE_PHASES)}
            for size, batch in sorted(counts.batches.items())
        ],
        "memory_usage": [],
    }


def _tallies(counts: _core.Statistics | _core.BatchStatistics, *names: str) -> Json:
    tallies: dict[str, _core.Tally] = {name: getattr(counts, name) for name in names}
    return {name: {"count": tally.count, "ns": tally.ns} for name, tally in tallies.items()}
