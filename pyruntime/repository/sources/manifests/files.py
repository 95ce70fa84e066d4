"""Reads the files that --graph names, each again only when it has changed. All of it blocks."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pyruntime.config.errors import ConfigError
from pyruntime.graphs.manifest_document import Document
from pyruntime.graphs.yaml_reader import MAX_BYTES
from pyruntime.repository.sources.manifests.kinds import ManifestKind
from pyruntime.repository.sources.manifests.parsing import read_manifests
from pyruntime.repository.sources.model_source import is_incidental, is_open_for_writing

_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class FileContents:
    """With a `problem`, `documents` are those that the file held when it was last valid."""

    documents: list[Document] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    problem: str = ""
    stamp: object = None


class ManifestFiles:
    def __init__(self, paths: Sequence[str], kinds: Mapping[str, ManifestKind]) -> None:
        self._kinds = kinds
        self._last: dict[Path, dict[Path, FileContents]] = {Path(path): {} for path in paths}

    def read(self) -> dict[Path, FileContents]:
        for root, last in self._last.items():
            try:
                files = _files_at(root)
            except OSError as error:
                problem = f"{root}: cannot read it, for --graph: {error.strerror}"
                held = [one for contents in last.values() for one in contents.documents]
                self._last[root] = {root: FileContents(held, problem=problem)}
            else:
                self._last[root] = {
                    path: _read(path, last.get(path), path == root, self._kinds) for path in files
                }
        return {path: one for last in self._last.values() for path, one in last.items()}


def _files_at(root: Path) -> list[Path]:
    """As `kubectl apply -f` chooses them. A ConfigMap's are links into its hidden folders."""
    try:
        names = sorted(entry.name for entry in os.scandir(root))
    except NotADirectoryError:
        return [root]
    paths = (root / name for name in names if not is_incidental(name))
    return [path for path in paths if path.suffix.lower() in _SUFFIXES and path.is_file()]


def _read(
    path: Path, last: FileContents | None, is_named: bool, kinds: Mapping[str, ManifestKind]
) -> FileContents:
    stamp: object = None
    try:
        status = path.stat()
        if last and not path.is_file():
            return last  # a pipe, as from `--graph <(helm template ...)`, can be read only once
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if last and (last.stamp == stamp or is_open_for_writing(path)):
            return last
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if not data.strip() and (is_named or (last and last.documents)):
            raise ConfigError(f"{path}: the file is empty; if that is meant, put a # comment in it")
        found = read_manifests(data, str(path), kinds)
    except OSError as error:
        return replace(last or FileContents(), problem=f"{path}: {error.strerror}", stamp=None)
    except ConfigError as error:
        return replace(last or FileContents(), problem=str(error), stamp=stamp)
    return FileContents(found.documents, found.skipped, stamp=stamp)
