"""The model repositories and manifests that the server was given, as one listing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pyruntime.config.errors import as_utf8
from pyruntime.options.fields import RepositoryOptions
from pyruntime.repository.sources.layout import model_folders
from pyruntime.repository.sources.manifests.kinds import ManifestKind
from pyruntime.repository.sources.model_source import (
    BrokenSource,
    LocalFolder,
    ModelSource,
    Scratch,
)

if TYPE_CHECKING:
    from pyruntime.repository.sources.manifests.store import ManifestStore

# By name. A model with more than one source cannot be loaded.
Listing = dict[str, list[ModelSource]]

DUPLICATE = "model appears in two or more repositories"  # Triton's words


def models_in(root: Path) -> dict[str, ModelSource]:
    return {as_utf8(folder.name): _source_of(folder) for folder in model_folders(root)}


def _source_of(folder: Path) -> ModelSource:
    if folder.name == as_utf8(folder.name):
        return LocalFolder(folder)
    label = as_utf8(str(folder))
    return BrokenSource(label, f"{label}: the folder's name is not UTF-8; rename it")


class Stores:
    def __init__(self, options: RepositoryOptions, manifest_kinds: Sequence[ManifestKind]) -> None:
        self.scratch = scratch = Scratch()
        self._listers = [_lister_of(location, scratch) for location in options.locations]
        self.manifests: ManifestStore | None = None
        if options.graph_paths or options.graph_json:
            from pyruntime.repository.sources.manifests import store

            self.manifests = store.ManifestStore(options, scratch, manifest_kinds)

    def listing(self) -> Listing:
        """Blocks, and raises ConfigError."""
        listing: Listing = {}
        for list_models in self._listers:
            for name, source in list_models().items():
                listing.setdefault(name, []).append(source)
        if self.manifests:
            listing |= {name: [source] for name, source in self.manifests.models(listing).items()}
        return listing


def _lister_of(location: str, scratch: Scratch) -> Callable[[], dict[str, ModelSource]]:
    if "://" not in location:
        return partial(models_in, Path(location).absolute())
    from pyruntime.repository.sources.object_store import RemoteStore

    return RemoteStore(location, scratch).models
