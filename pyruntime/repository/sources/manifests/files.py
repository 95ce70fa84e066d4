"""Reads the files that --graph names, each again only when it has changed. All of it blocks.

It splits a file into manifests, skips those of unknown kinds, and checks their common fields.
"""

import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pyruntime.config.errors import ConfigError, closest
from pyruntime.graphs.manifest_document import Document, Part
from pyruntime.graphs.yaml_reader import MAX_BYTES, read_values
from pyruntime.repository.sources.manifests.kinds import ManifestKind
from pyruntime.repository.sources.model_source import is_incidental, is_open_for_writing

_SUFFIXES = (".yaml", ".yml", ".json")

_METADATA = (
    *("name", "namespace", "labels", "annotations", "generateName", "uid", "resourceVersion"),
    *("generation", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
    *("ownerReferences", "finalizers", "managedFields", "selfLink"),
)
_MAX_NAME_BYTES = 253  # Kubernetes'
_MIN_LIKENESS = 0.8  # how alike a misspelling is to what was meant


@dataclass(frozen=True)
class FileContents:
    """With a `problem`, `documents` are those that the file held when it was last valid."""

    documents: list[Document] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # a line for the log about each of the others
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
        return replace(read_manifests(data, str(path), kinds), stamp=stamp)
    except OSError as error:
        return replace(last or FileContents(), problem=f"{path}: {error.strerror}", stamp=None)
    except ConfigError as error:
        return replace(last or FileContents(), problem=str(error), stamp=stamp)


def read_manifests(data: bytes, file: str, kinds: Mapping[str, ManifestKind]) -> FileContents:
    """Raises ConfigError. `file` is only for messages."""
    found = FileContents()
    annotations = [name for kind in kinds.values() for name in kind.annotations]
    stop_annotations = [kind.stop_annotation for kind in kinds.values() if kind.stop_annotation]
    for part in (one for value in read_values(data, file) for one in _flatten_lists(value)):
        if kind := _known_kind(part, kinds):
            document = _document(kind, part, annotations)
            stops = (document.annotations[name] for name in stop_annotations)
            if stop := next((one for one in stops if one.text("").lower() == "true"), None):
                found.skipped.append(stop.locate("skipped: it is stopped"))
            else:
                found.documents.append(document)
        else:
            what = f"{part['kind'].text()!r} of {part['apiVersion'].text()!r}"
            found.skipped.append(f"{part.location}: skipped a document of the kind {what}")
    return found


def _flatten_lists(part: Part) -> Iterator[Part]:
    """`kubectl get` writes a List, and the API itself a PipelineList, say."""
    if not isinstance(part.value, dict):
        part.refuse("a document must be a mapping, with apiVersion, kind, metadata and spec")
    if part["kind"].text("").endswith("List") and "items" in part.value:
        for item in part["items"].elements():
            yield from _flatten_lists(item)
    else:
        yield part


def _known_kind(part: Part, kinds: Mapping[str, ManifestKind]) -> str | None:
    """None for another program's. A near miss is refused, or its graph would silently be absent."""
    kind = part["kind"].text()
    if not (plain := unicodedata.normalize("NFKC", kind).strip()):
        part["kind"].refuse("this field is required")
    # An LLMInferenceService is no misspelling.
    meant = closest(plain, (one for one in kinds if abs(len(one) - len(plain)) <= 1), _MIN_LIKENESS)
    if meant and not part["apiVersion"].is_given:
        part["apiVersion"].refuse(f"this field is required; use {kinds[meant].api_version!r}")
    version = part["apiVersion"].text()
    if meant is None:
        return None
    groups = {one.api_version.partition("/")[0] for one in kinds.values()}
    group = version.partition("/")[0]
    is_foreign = "." in group and not closest(group, groups, _MIN_LIKENESS)
    prefix = kinds[meant].unique_prefix  # Pipeline has none: Tekton, for example, has one too
    if is_foreign and not (prefix and kind.startswith(prefix)):
        return None
    if kind != meant:
        part["kind"].refuse(f"found {kind!r}; did you mean {meant!r}?")
    if version != (needed := kinds[kind].api_version):
        part["apiVersion"].refuse(f"found {version!r}, but {kind} needs {needed!r}")
    return kind


def _document(kind: str, part: Part, annotations: list[str]) -> Document:
    part.only("apiVersion", "kind", "metadata", "spec", ignored=["status"])
    named = part["metadata"].only(*_METADATA)["name"]
    name = named.text()
    if not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        named.refuse(f"a name has from 1 to {_MAX_NAME_BYTES} characters")
    if not name.isprintable() or "/" in name or name.startswith("."):
        named.refuse(f"{name!r} cannot name a model; use letters, digits and '-'")
    root = replace(part, subject=f"{kind} {name!r}")
    root["spec"].required().entries()
    for key, annotation in root["metadata"]["annotations"].entries().items():
        if key.startswith("pyruntime/") and key not in annotations:
            hint = "".join(f"; did you mean {name!r}?" for name in annotations)
            annotation.refuse(f"unknown annotation{hint}")
    return Document(kind, name, root)
