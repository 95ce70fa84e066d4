"""The operations behind the HTTP routes and gRPC methods: health, metadata, statistics, control.

Results are shaped as the protocol's JSON, whose keys are also the fields of its gRPC messages. A
refusal is a `_core.Error`. Inference needs nothing from here but `engine`.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Any

from pyruntime import _core
from pyruntime._core import Code, Error, Phase
from pyruntime.config.schema import ModelConfig
from pyruntime.config.tensors import tensor_metadata
from pyruntime.options.fields import Options
from pyruntime.repository.catalog import Catalog, State
from pyruntime.repository.manager import Repository
from pyruntime.repository.sources.overrides import FILE_PREFIX
from pyruntime.supervisor.runtime import Runtime
from pyruntime.telemetry.metrics.collector import MetricsCollector
from pyruntime.telemetry.statistics import statistics
from pyruntime.telemetry.tracing.tracer import Settings, Tracing

if TYPE_CHECKING:
    from pyruntime.graphs.diagram import Diagram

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
    "sequence",
    "statistics",
    "trace",
)


class Service:
    """A `version` is text, as the protocol has it. An empty one means the latest."""

    def __init__(self, options: Options, runtime: Runtime, repository: Repository) -> None:
        self.engine = runtime.engine
        self.engine.max_waiting_bytes = options.max_waiting_bytes
        self._runtime = runtime
        self.tracing = Tracing(runtime.engine, options.trace, options.exit_timeout_s)
        self._metrics = MetricsCollector(runtime.engine, options.metrics_config)
        repository.lifecycle.before_serving.append(self._metrics.watch)
        self._options = options
        self.repository = repository
        self.readiness = runtime.readiness
        self.regions: _core.SharedRegions | None = _core.SharedRegions()  # None if not allowed

    def close(self) -> None:
        self._metrics.close()

    @property
    def gpu_count(self) -> int:
        return self._runtime.gpu_count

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
        return self.repository.catalog

    def require_started(self) -> None:
        if self.engine.phase is Phase.STARTING:
            raise Error(Code.UNAVAILABLE, "the server is still loading its models; try again")

    async def is_ready(self) -> bool:
        if self.engine.phase is not Phase.SERVING:
            return False
        if not self._options.has_strict_readiness:
            return True
        entries = self.catalog.values()
        models = {one.model for entry in entries for one in entry.versions.values()}
        are_loaded = all(entry.state is State.READY for entry in entries)
        return are_loaded and await self.readiness.check(models)

    async def is_model_ready(self, name: str, version: str) -> bool:
        is_ready = await self.readiness.check_model(name, version)
        return is_ready and self.engine.phase is Phase.SERVING

    def server_metadata(self) -> Json:
        version = metadata.version("pyruntime")
        extensions = _EXTENSIONS + (() if self.regions is None else ("system_shared_memory",))
        if self.regions is not None and self.gpu_count:
            extensions += ("cuda_shared_memory",)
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
            "inputs": [tensor_metadata(tensor, config) for tensor in config.input],
            "outputs": [tensor_metadata(tensor, config) for tensor in config.output],
        }

    def model_graph(self, name: str, version: str) -> Diagram:
        from pyruntime.repository.diagrams import draw_served

        number = self.engine.find(name, version).version
        if (spec := self.repository.lifecycle.graphs().get(name)) is None:
            problem = "is a single model, not an ensemble, an InferenceGraph or a Pipeline"
            raise Error(Code.INVALID_ARGUMENT, f"{name!r} {problem}")
        return draw_served(spec, self.catalog, self.catalog[name].versions[number])

    def statistics(self, name: str, version: str) -> Json:
        return statistics(self.catalog, name, version)

    def metrics(self) -> bytes:
        custom = self._runtime.model_metrics
        return self._metrics.scrape(self.catalog, self.repository.lifecycle.feeders, custom)

    def trace_settings(self, name: str, changes: Mapping[str, object]) -> Settings:
        """Makes the changes, and returns every setting. An empty name means the global ones."""
        if name and name not in self.catalog:
            raise Error(Code.INVALID_ARGUMENT, f"Request for unknown model : {name[:200]}")
        self.tracing.update(name, changes)
        return self.tracing.settings(name)

    async def repository_index(self, only_ready: bool) -> list[Json]:
        rows = await self.repository.index()
        return [row for row in rows if not only_ready or row.get("state") == State.READY.value]

    async def load_model(self, name: str, parameters: Mapping[str, object]) -> None:
        self.repository.require_control()
        self.require_started()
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
        await self.repository.load_model(name, config, files)

    async def unload_model(self, name: str, parameters: Mapping[str, object]) -> None:
        if not isinstance(dependents := parameters.get("unload_dependents", False), bool):
            raise Error(Code.INVALID_ARGUMENT, "unload_dependents must be true or false")
        self.require_started()
        await self.repository.unload_model(name, dependents)
