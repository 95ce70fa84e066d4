"""The models that `InferenceService` and `Model` documents name, as places to load from."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from pyruntime.config.errors import ConfigError
from pyruntime.repository.sources.manifests.artifact import Artifact, arrange
from pyruntime.repository.sources.manifests.storage import Storage
from pyruntime.repository.sources.model_source import Files, Scratch, Stamps


class ManifestModel:
    def __init__(self, artifact: Artifact, scratch: Scratch) -> None:
        self._artifact = artifact
        self._scratch = scratch
        self._storage = Storage(artifact.uri, Path(artifact.where.file).parent, scratch)

    @property
    def label(self) -> str:
        return self._storage.label or self._artifact.where.place

    def stamps(self) -> Stamps:
        return self._storage.stamps()

    def is_writing(self, paths: Iterable[str]) -> bool:
        return self._storage.is_writing(paths)

    def fetch(self, stamps: Stamps | None) -> Files:
        try:
            source = self._storage.fetch(self._artifact.name, self.label, stamps)
        except OSError as error:
            problem = f"cannot read {self.label}: {error.strerror or error}"
            raise ConfigError(self._artifact.where.locate(problem)) from None
        return arrange(self._artifact, source, self._scratch)
