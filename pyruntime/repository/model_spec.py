"""Reads a model as far as can be done without running it. Everything here blocks."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pyruntime.config.check import auto_groups, finish_config
from pyruntime.config.errors import ConfigError, DeferredCheck, refuse
from pyruntime.config.files import config_path
from pyruntime.config.read import identify, read_text
from pyruntime.config.schema import ModelConfig
from pyruntime.config.source_positions import ConfigFile
from pyruntime.config.text_parser import parse
from pyruntime.graphs.ensemble import compiler
from pyruntime.graphs.steps import StepsOf, cycle_problems
from pyruntime.options import ControlMode, RepositoryOptions
from pyruntime.repository.sources import mlserver_settings, overrides
from pyruntime.repository.sources.layout import select_versions
from pyruntime.repository.sources.manifests.graph_source import GraphSource
from pyruntime.repository.sources.model_source import Files, ModelSource, Scratch
from pyruntime.repository.sources.stores import DUPLICATE

if TYPE_CHECKING:
    from pyruntime.graphs.definition import Definition

_NO_ENSEMBLE = "--fuse-steps={}: it is not an ensemble, and only an ensemble's steps can be fused"


@dataclass(eq=False)
class ModelSpec:
    """A model as it is written. It can be loaded only if it has no `errors`."""

    name: str
    files: Files
    origin: ConfigFile
    config: ModelConfig | None = None  # None if it cannot be read, or if there is a definition
    definition: Definition | None = None  # of a graph from a manifest
    versions: list[int] = field(default_factory=list)
    is_overridden: bool = False  # a load request supplied its configuration, files or folder
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    auto_groups: dict[int, int] = field(default_factory=dict)  # which `config` has on the CPU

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
        """The steps that it calls by version."""
        steps = self.config.ensemble_scheduling.step if self.config else ()
        return {(one.model_name, one.model_version) for one in steps if one.model_version >= 0}

    def refuse_cycle(self, steps_of: StepsOf) -> None:
        """Raises ConfigError if it is a step of itself, however deep."""
        if self.definition:
            if problem := "".join(cycle_problems(self.definition, steps_of)):
                raise ConfigError(problem)
        elif self.is_ensemble:
            refuse(self.files.folder, compiler.cycle_problems(self.config, steps_of))

    def explain(self, error: Exception) -> str:
        """The error's message, naming files as the user knows them."""
        text = self.origin.explain(error).replace(str(self.files.folder), self.files.label)
        # Many an ImportError begins with a blank line, which would part its name from its cause.
        return re.sub(r"\A(.*:) *\n\s*", r"\1 ", text)

    def identity(self, version: int) -> object:
        """Equal for two drafts if loading this version from either would come to the same."""
        config = copy_of(self.config)
        config.ClearField("version_policy")
        stamps = {p: one for p, one in self.files.stamps.items() if belongs_to(p, version)}
        return config, self.auto_groups, self.files.label, stamps


def belongs_to(path: str, version: int) -> bool:
    """Whether a path in a model's folder is neither a configuration nor another version's."""
    top = path.partition("/")[0]
    return top == str(version) if top.isdecimal() else top not in ("config.pbtxt", "configs")


def copy_of(config: ModelConfig) -> ModelConfig:
    copy = ModelConfig()
    copy.CopyFrom(config)
    return copy


class Reader:
    def __init__(
        self,
        options: RepositoryOptions,
        scratch: Scratch,
        may_complete: Callable[[Path], bool] = lambda _: True,
    ) -> None:
        """`may_complete` says whether the Python model in a folder may add to its configuration."""
        self._may_complete = may_complete
        self._options = options
        self._scratch = scratch

    def read(
        self,
        name: str,
        places: Sequence[ModelSource],
        override: str | None = None,
        excuses: Collection[DeferredCheck] = (),
    ) -> ModelSpec:
        """Raises ConfigError only if the model's files cannot be had."""
        place, *others = places
        if others:
            raise ConfigError(f"{DUPLICATE}: {', '.join(one.label for one in places)}")
        try:
            files = self._fetch(place)
            if not isinstance(place, GraphSource):
                files = mlserver_settings.in_repository_layout(
                    name, files, self._scratch, self._options.config_name
                )
        except OSError as error:
            raise ConfigError(f"{place.label}: cannot read the model: {error}") from None
        if not isinstance(place, GraphSource):
            return self._draft(name, files, override, excuses)
        if name in self._options.fused_steps:
            raise ConfigError(_NO_ENSEMBLE.format(name))
        if override is not None:
            raise ConfigError(f"it is a graph, which takes no 'config'; edit {place.label}")
        return ModelSpec(
            name, files, ConfigFile(place.label), definition=place.definition, versions=[1]
        )

    def read_upload(self, name: str, override: str, uploads: Mapping[str, bytes]) -> ModelSpec:
        """Raises OSError if the files cannot be stored."""
        # No stamp is equal to another upload's.
        files = self._scratch.new_files(name, f"<upload>/{name}", {"": object()})
        overrides.write_uploads(uploads, files.folder)
        return self._draft(name, files, override, ())

    def _fetch(self, place: ModelSource) -> Files:
        reloads = self._options.control_mode is not ControlMode.NONE
        for _ in range(self._options.load_retries):
            with contextlib.suppress(OSError):
                return place.fetch(place.stamps() if reloads else None)
        return place.fetch(place.stamps() if reloads else None)

    def _draft(
        self, name: str, files: Files, override: str | None, excuses: Collection[DeferredCheck]
    ) -> ModelSpec:
        draft = ModelSpec(
            name, files, ConfigFile(overrides.LABEL), is_overridden=override is not None
        )
        with _noting_errors(draft):
            if override is None:
                self._read_file(draft)
            else:
                draft.config = overrides.parse_config(override)
            if draft.config is not None:
                self._finish(draft, draft.config, set(excuses))
        return draft

    def _read_file(self, draft: ModelSpec) -> None:
        path = config_path(draft.files.folder, self._options.config_name)
        text = read_text(path)
        draft.origin = ConfigFile(
            f"{draft.files.label}/{path.relative_to(draft.files.folder)}", text
        )
        if text is None and not self._options.completes_configs:
            raise ConfigError(f"{path}: no such file; --disable-auto-complete-config requires it")
        draft.config, mistakes = parse(text or "")
        draft.errors += draft.origin.locate(mistakes)

    def _finish(self, draft: ModelSpec, config: ModelConfig, excuses: set[DeferredCheck]) -> None:
        folder = draft.files.folder
        misnamed = identify(config, folder)
        if draft.name == folder.name and draft.files.source is None:  # or a manifest names it
            draft.errors += draft.origin.locate(misnamed)
        config.name = draft.name
        if draft.name in self._options.fused_steps and not draft.is_ensemble:
            draft.errors.append(_NO_ENSEMBLE.format(draft.name))
        if draft.is_overridden and not self._options.allows_upload:
            overrides.refuse_other_code(config, folder, self._options.config_name)
        if self._options.completes_configs and (
            config.backend == "tensorrt"
            or (config.backend == "python" and self._may_complete(folder))
        ):
            excuses.add(DeferredCheck.COMPLETION)
        draft.auto_groups = auto_groups(config)
        with _noting_errors(draft):
            draft.warnings += draft.origin.locate(finish_config(config, folder, excuses))
        if config.backend or config.platform:
            draft.versions = select_versions(config, folder, DeferredCheck.MACHINE in excuses)


@contextlib.contextmanager
def _noting_errors(draft: ModelSpec) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        draft.errors += draft.explain(error).split("\n")
    except OSError as error:
        draft.errors.append(draft.explain(ConfigError(f"{error.filename}: {error.strerror}")))
