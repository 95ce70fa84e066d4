"""Reads a model's configuration and versions into a `ModelSpec`, without running the model."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

from pyruntime.config.errors import ConfigError, DeferredCheck, refuse
from pyruntime.config.files import config_path
from pyruntime.config.read import identify, read_text
from pyruntime.config.schema import ModelConfig
from pyruntime.config.text_parser import ConfigFile, parse
from pyruntime.config.validation import auto_groups, finish_config
from pyruntime.graphs import ir
from pyruntime.graphs.definition import Definition, Scope
from pyruntime.graphs.ensemble import compiler
from pyruntime.graphs.steps import StepsOf
from pyruntime.options.fields import ControlMode, RepositoryOptions
from pyruntime.repository.sources import mlserver_settings, overrides
from pyruntime.repository.sources.layout import select_versions, stamps_of_version
from pyruntime.repository.sources.manifests.graph_source import GraphSource
from pyruntime.repository.sources.model_source import ModelFiles, ModelSource, Scratch
from pyruntime.repository.sources.stores import DUPLICATE

_NO_ENSEMBLE = "--fuse-steps={}: it is not an ensemble, and only an ensemble's steps can be fused"


@dataclass(eq=False)
class ModelSpec:
    """A model as it is written. It can be loaded only if it has no `errors`."""

    name: str
    files: ModelFiles
    config_file: ConfigFile
    config: ModelConfig | None = None  # None if it cannot be read, or if there is a definition
    definition: Definition | None = None  # of a graph from a manifest
    versions: list[int] = field(default_factory=list)
    is_overridden: bool = False  # a load request supplied its configuration, files or folder
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    auto_groups: dict[int, int] = field(default_factory=dict)  # each KIND_AUTO group's count
    leaves_count_open: bool = False  # it does not say how many instances to have
    has_torch_source: bool = False  # it is a PyTorch model, and some version has Python files

    @property
    def is_ensemble(self) -> bool:
        return self.config is not None and self.config.HasField("ensemble_scheduling")

    @property
    def is_graph(self) -> bool:
        return self.definition is not None or self.is_ensemble

    @functools.cached_property
    def steps(self) -> list[str]:
        if self.definition:
            return list(self.definition.steps)
        return compiler.step_models(self.config) if self.is_ensemble else []

    @functools.cached_property
    def pins(self) -> set[tuple[str, int]]:
        """The steps that it calls by version number."""
        steps = self.config.ensemble_scheduling.step if self.config else ()
        return {(one.model_name, one.model_version) for one in steps if one.model_version >= 0}

    def refuse_errors(self) -> None:
        if self.errors:
            raise ConfigError("\n".join(self.errors))

    def refuse_cycle(self, steps: StepsOf) -> None:
        """Raises ConfigError if it is a step of itself, however deep."""
        if self.definition:
            self.definition.refuse_cycle(steps)
        elif self.is_ensemble:
            refuse(self.files.folder, compiler.cycle_problems(self.config, steps))

    def compile(self, scope: Scope, failed: Collection[str] = ()) -> tuple[ModelConfig, ir.Graph]:
        """For a graph of any dialect. `failed` are models that did not load. Raises ConfigError."""
        if self.definition:
            if problems := "\n".join(self.definition.step_problems(scope.models, failed)):
                raise ConfigError(problems)
            return self.definition.compile(scope)
        config, folder = deepcopy(self.config), self.files.folder
        refuse(folder, compiler.failed_steps(config, failed))
        return config, compiler.compile_ensemble(config, folder, scope.models)

    def explain(self, error: Exception) -> str:
        """The error's message, naming files as the user knows them."""
        text = self.config_file.explain(error).replace(str(self.files.folder), self.files.label)
        # An ImportError often begins with a blank line, which would separate it from its cause.
        return re.sub(r"\A(.*:) *\n\s*", r"\1 ", text)

    def is_like(self, other: ModelSpec) -> bool:
        has_same_files = self.files.stamps == other.files.stamps
        return has_same_files and self.config == other.config and self.versions == other.versions

    def identity(self, version: int) -> object:
        """Equal for two specs if loading this version from either would give the same model."""
        assert self.config is not None
        config = deepcopy(self.config)
        config.ClearField("version_policy")
        stamps = stamps_of_version(self.files.stamps, version)
        return config, self.auto_groups, self.leaves_count_open, self.files.label, stamps


def steps_of(specs: Mapping[str, ModelSpec]) -> dict[str, list[str]]:
    return {name: spec.steps for name, spec in specs.items()}


@dataclass(frozen=True)
class SpecReader:
    """Its methods block."""

    options: RepositoryOptions
    scratch: Scratch
    # Whether the Python model in a folder may add to its configuration.
    may_complete: Callable[[Path], bool] = lambda _: True
    deferred: Collection[DeferredCheck] = ()  # the checks to skip

    def read(self, name: str, sources: list[ModelSource], override: str | None = None) -> ModelSpec:
        """Raises ConfigError only if the files cannot be fetched."""
        source, *others = sources
        if others:
            raise ConfigError(f"{DUPLICATE}: {', '.join(one.label for one in sources)}")
        try:
            files = self._fetch(source)
            if not isinstance(source, GraphSource):
                files = mlserver_settings.in_repository_layout(
                    name, files, self.scratch, self.options.config_name
                )
        except OSError as error:
            raise ConfigError(f"{source.label}: cannot read the model: {error}") from None
        if not isinstance(source, GraphSource):
            return self._read_config(name, files, override)
        if name in self.options.fused_steps:
            raise ConfigError(_NO_ENSEMBLE.format(name))
        if override is not None:
            raise ConfigError(f"it is a graph, which takes no 'config'; edit {source.label}")
        manifest = ConfigFile(source.label)
        return ModelSpec(name, files, manifest, definition=source.definition, versions=[1])

    def read_upload(self, name: str, override: str, uploads: Mapping[str, bytes]) -> ModelSpec:
        """Raises OSError if the files cannot be stored."""
        # No stamp is equal to another upload's.
        files = self.scratch.new_files(name, f"<upload>/{name}", {"": object()})
        overrides.write_uploads(uploads, files.folder)
        return self._read_config(name, files, override)

    def _fetch(self, source: ModelSource) -> ModelFiles:
        reloads = self.options.control_mode is not ControlMode.NONE
        for _ in range(self.options.load_retries):
            with contextlib.suppress(OSError):
                return source.fetch(source.stamps() if reloads else None)
        return source.fetch(source.stamps() if reloads else None)

    def _read_config(self, name: str, files: ModelFiles, override: str | None) -> ModelSpec:
        spec = ModelSpec(name, files, ConfigFile(overrides.LABEL))
        spec.is_overridden = override is not None
        with _collecting_errors(spec):
            if override is None:
                self._read_file(spec)
            else:
                spec.config = overrides.parse_config(override)
            if spec.config is not None:
                self._finish(spec, spec.config)
        return spec

    def _read_file(self, spec: ModelSpec) -> None:
        path = config_path(spec.files.folder, self.options.config_name)
        text = read_text(path)
        spec.config_file = ConfigFile(spec.files.label_of(path), text)
        if text is None and not self.options.completes_configs:
            raise ConfigError(f"{path}: no such file; --disable-auto-complete-config requires it")
        spec.config, mistakes = parse(text or "")
        spec.errors += spec.config_file.locate(mistakes)

    def _finish(self, spec: ModelSpec, config: ModelConfig) -> None:
        folder, deferred = spec.files.folder, set(self.deferred)
        misnamed = identify(config, folder)
        if spec.name == folder.name and spec.files.source is None:  # else it is named elsewhere
            spec.errors += spec.config_file.locate(misnamed)
        config.name = spec.name
        if spec.name in self.options.fused_steps and not spec.is_ensemble:
            spec.errors.append(_NO_ENSEMBLE.format(spec.name))
        if spec.is_overridden and not self.options.allows_upload:
            overrides.refuse_other_code(config, folder, self.options.config_name)
        if self.options.completes_configs and (
            config.backend == "tensorrt"
            or (config.backend == "python" and self.may_complete(folder))
        ):
            deferred.add(DeferredCheck.COMPLETION)
        spec.auto_groups = auto_groups(config)
        spec.leaves_count_open = [group.count for group in config.instance_group] in ([], [0])
        with _collecting_errors(spec):
            spec.warnings += spec.config_file.locate(finish_config(config, folder, deferred))
        spec.has_torch_source = config.backend == "pytorch" and any(folder.glob("*/*.py"))
        if config.backend or config.platform:
            spec.versions = select_versions(config, folder, DeferredCheck.MACHINE in deferred)


@contextlib.contextmanager
def _collecting_errors(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        spec.errors += spec.explain(error).split("\n")
    except OSError as error:
        spec.errors.append(spec.explain(ConfigError(f"{error.filename}: {error.strerror}")))
