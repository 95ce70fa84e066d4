"""Lists the graphs and models that --graph and --graph-json describe, for the repository."""

import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from pyruntime.config.errors import ConfigError
from pyruntime.graphs.manifest_document import Document
from pyruntime.options.fields import GRAPH_JSON_NAME, RepositoryOptions
from pyruntime.repository.sources.manifests.files import FileContents, ManifestFiles
from pyruntime.repository.sources.manifests.graph_source import GraphSource
from pyruntime.repository.sources.manifests.kinds import ManifestKind
from pyruntime.repository.sources.model_source import BrokenSource, ModelSource, Scratch

log = logging.getLogger("pyruntime")


class ManifestStore:
    def __init__(
        self, options: RepositoryOptions, scratch: Scratch, kinds: Sequence[ManifestKind]
    ) -> None:
        self.skipped: list[str] = []  # what the last listing skipped, and why
        self._options = options
        self._scratch = scratch
        self._kinds = {kind.name: kind for kind in kinds}
        self._files = ManifestFiles(options.graph_paths, self._kinds)
        self._lock = threading.Lock()
        # A document is the same object for as long as its file is unchanged.
        self._sources: dict[Document, ModelSource | str] = {}
        self._from_flag: list[Document] = []
        self._flag_problem: dict[str, ModelSource] = {}
        if spec := options.graph_json:
            try:
                self._from_flag = [k.read_graph_json(spec) for k in kinds if k.read_graph_json]
            except ConfigError as error:
                self._flag_problem[GRAPH_JSON_NAME] = BrokenSource("--graph-json", str(error))

    def models(self, local: Mapping[str, Sequence[ModelSource]]) -> dict[str, ModelSource]:
        """Blocks. `local` is what the model repositories hold, and the result overrides that."""
        with self._lock:
            skipped: list[str] = []
            sources = dict(self._flag_problem)
            named: dict[str, list[Document]] = defaultdict(list)
            for document in self._from_flag:
                named[document.name].append(document)
            for path, contents in self._files.read().items():
                skipped += contents.skipped
                if contents.problem:
                    sources |= self._unreadable(str(path), contents, local)
                    continue
                for document in contents.documents:
                    named[document.name].append(document)

            known = {one for documents in named.values() for one in documents}
            self._sources = {one: source for one, source in self._sources.items() if one in known}
            for name, documents in named.items():
                source = self._choose(documents, local.get(name, ()))
                if isinstance(source, str):
                    skipped.append(documents[0].root.locate(f"skipped: {source}"))
                else:
                    sources[name] = source
            if not named and not sources:
                kinds = " or ".join(", ".join(self._kinds).rsplit(", ", 1)) or "manifest"
                skipped += (f"{path}: no {kinds} is here" for path in self._options.graph_paths)

            logged, self.skipped = set(self.skipped), skipped
            for line in skipped:
                if line not in logged:
                    log.warning("%s", line)
            return sources

    def _choose(
        self, documents: Sequence[Document], local: Sequence[ModelSource]
    ) -> ModelSource | str:
        """The source for all the documents of one name, or why they are skipped."""
        graphs = [one for one in documents if self._kinds[one.kind].read_graph]
        first = (graphs or documents)[0]
        if local and not graphs:
            return f"the model of that name in {local[0].label} is used instead"
        if local:
            return _name_conflict(first, f"the model in {local[0].label}")
        for other in documents:
            if other.content != first.content:
                return _name_conflict(first, f"a different {other.kind}, at {other.root.location},")
        source, *repeats = map(self._cached_source_of, documents)
        for other, repeat in zip(documents[1:], repeats, strict=True):
            if not graphs and _are_different_files(source, repeat):
                twin = f"a {other.kind} with other files, at {other.root.location},"
                return _name_conflict(first, twin)
        return source

    def _cached_source_of(self, document: Document) -> ModelSource | str:
        if document not in self._sources:
            try:
                self._sources[document] = self._source_of(document)
            except ConfigError as error:
                self._sources[document] = BrokenSource(document.root.file, str(error))
        return self._sources[document]

    def _source_of(self, document: Document) -> ModelSource | str:
        kind = self._kinds[document.kind]
        if kind.read_graph:
            return GraphSource(document, kind.read_graph(document))
        from pyruntime.repository.sources.manifests.storage import StoredSource

        assert kind.read_model is not None
        if isinstance(artifact := kind.read_model(document), str):
            return artifact
        return StoredSource(document, artifact, self._scratch)

    def _unreadable(
        self, path: str, contents: FileContents, local: Mapping[str, object]
    ) -> dict[str, ModelSource]:
        """What an unreadable file last held is refused a reload, and so goes on serving."""
        held, problem = contents.documents, contents.problem
        if not held:
            return {path: BrokenSource(path, problem, is_file=True)}
        own = (one for one in held if self._kinds[one.kind].read_graph or one.name not in local)
        return {one.name: BrokenSource(path, problem) for one in own}


def _are_different_files(one: ModelSource | str, other: ModelSource | str) -> bool:
    """One relative storageUri means two things in the manifests of two folders."""
    if not isinstance(one, str | BrokenSource) and not isinstance(other, str | BrokenSource):
        with contextlib.suppress(OSError):  # a URL, or nothing at all
            return not Path(one.label).samefile(other.label)
    return False


def _name_conflict(document: Document, other: str) -> BrokenSource:
    problem = f"{other} has this name too; rename one of them"
    return BrokenSource(document.root.file, document.root["metadata"]["name"].locate(problem))
