"""The `ModelSource` of a graph in a manifest, and look-ups of manifests in a listing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pyruntime.repository.sources.model_source import BrokenSource, ModelFiles, ModelSource, Stamps

if TYPE_CHECKING:
    from pyruntime.graphs.definition import Definition
    from pyruntime.graphs.manifest_document import Document


@dataclass(frozen=True)
class GraphSource(ModelSource):
    """It changes when its document's meaning does, whatever else happens in its file."""

    document: Document
    definition: Definition

    @property
    def label(self) -> str:
        return self.document.root.file

    def stamps(self) -> Stamps:
        return {"": self.document.content}

    def fetch(self, stamps: Stamps | None) -> ModelFiles:
        return ModelFiles(Path(self.label), self.label, stamps or {})


def definitions_in(listing: Mapping[str, Sequence[ModelSource]]) -> dict[str, Definition]:
    return {
        name: source.definition
        for name, (source, *_) in listing.items()
        if isinstance(source, GraphSource)
    }


def unreadable_in(listing: Mapping[str, Sequence[ModelSource]]) -> dict[str, str]:
    """By the name that each is listed under, why a manifest's file cannot be read."""
    return {
        name: source.reason
        for name, (source, *_) in listing.items()
        if isinstance(source, BrokenSource) and source.is_file
    }
