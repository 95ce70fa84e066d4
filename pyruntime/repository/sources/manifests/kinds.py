"""What a plugin tells the repository about a kind of manifest that it can read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyruntime.graphs.definition import Definition
    from pyruntime.graphs.manifest_document import Document
    from pyruntime.repository.sources.manifests.storage import Artifact


@dataclass(frozen=True)
class ManifestKind:
    """Its functions run off the event loop, and raise ConfigError."""

    name: str
    api_version: str
    # A kind has one of these two. `read_model` may instead return why the document is skipped.
    read_graph: Callable[[Document], Definition] | None = None
    read_model: Callable[[Document], Artifact | str] | None = None
    # No other project has a kind that starts like this, so another API group is a mistake.
    unique_prefix: str = ""
    annotations: tuple[str, ...] = ()  # those that it reads, of the ones that start `pyruntime/`
    stop_annotation: str = ""  # a document that sets this to "true" is skipped
    read_graph_json: Callable[[str], Document] | None = None  # makes a document of --graph-json
