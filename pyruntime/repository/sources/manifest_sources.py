"""What a name in a manifest stands for, in the repository's listing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pyruntime.config.errors import ConfigError
from pyruntime.repository.sources.model_source import Files, ModelSource, Refused, Stamps

if TYPE_CHECKING:
    from pyruntime.graphs.definition import Definition
    from pyruntime.graphs.documents import Document


@dataclass(frozen=True)
class GraphSource:
    """It changes when its document's meaning does, whatever else happens in its file."""

    document: Document
    definition: Definition

    @property
    def label(self) -> str:
        return self.document.root.file

    def stamps(self) -> Stamps:
        return {"": self.document.content}

    def is_writing(self, paths: Iterable[str]) -> bool:
        return False  # such a file is not read

    def fetch(self, stamps: Stamps | None) -> Files:
        return Files(Path(self.label), self.label, stamps or {})


@dataclass(frozen=True)
class StoredSource:
    """A manifest's model. Storage that cannot be reached is a change, so that a poll reports it."""

    stored: ModelSource
    document: Document

    @property
    def label(self) -> str:
        return self.stored.label

    def stamps(self) -> Stamps:
        try:
            return self.stored.stamps() | {"": self.document.content}
        except (OSError, ConfigError):
            return {"": ("unreachable", self.document.content)}

    def is_writing(self, paths: Iterable[str]) -> bool:
        return self.stored.is_writing(path for path in paths if path)

    def fetch(self, stamps: Stamps | None) -> Files:
        if stamps is not None and stamps[""] != self.document.content:
            stamps = self.stored.stamps() | {"": self.document.content}  # raises the reason
        return self.stored.fetch(stamps)


def definitions_in(listing: Mapping[str, Sequence[ModelSource]]) -> dict[str, Definition]:
    return {
        name: place.definition
        for name, (place, *_) in listing.items()
        if isinstance(place, GraphSource)
    }


def unreadable_in(listing: Mapping[str, Sequence[ModelSource]]) -> dict[str, str]:
    """By the name that each is listed under, why a manifest's file cannot be read."""
    return {
        name: place.reason
        for name, (place, *_) in listing.items()
        if isinstance(place, Refused) and place.is_file
    }
