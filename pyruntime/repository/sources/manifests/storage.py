"""The source of a manifest's model. Its `storageUri` is a folder, an archive or one file, which
is on this machine or at a URL.
"""

from __future__ import annotations

import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from pyruntime.config.errors import ConfigError
from pyruntime.graphs.manifest_document import Document, Part
from pyruntime.repository.sources.layout import is_model_name
from pyruntime.repository.sources.manifests.artifact import Artifact, arrange
from pyruntime.repository.sources.model_source import LocalFolder, ModelFiles, Scratch, Stamps
from pyruntime.repository.sources.object_store import RemoteStore
from pyruntime.worker.unpack import unpack

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
_CLUSTER_ONLY = ("pvc://", "oci://")


def uri_in(part: Part) -> str:
    uri = part.text()
    if not uri or "\0" in uri:
        part.refuse("it must be a path or a URL, such as models/iris or s3://bucket/iris")
    if uri.startswith(_CLUSTER_ONLY):
        part.refuse(f"{uri[:6]} needs Kubernetes; mount the files, and give their path")
    return uri


class StoredSource:
    """A `ModelSource`. It changes when its files or its manifest do."""

    def __init__(self, document: Document, artifact: Artifact, scratch: Scratch) -> None:
        """A path is relative to the manifest. An empty URI is a folder with nothing in it."""
        self._document = document
        self._artifact = artifact
        self._scratch = scratch
        uri, base = artifact.uri.removeprefix("file://"), Path(artifact.where.file).parent
        self._store = RemoteStore(uri, scratch) if "://" in uri else None
        self._path = (base / uri).absolute() if uri and not self._store else None
        # A URL's query may be its signature.
        label = self._store.label.partition("?")[0] if self._store else str(self._path or "")
        self.label = label or artifact.where.location

    def stamps(self) -> Stamps:
        """Storage that cannot be reached counts as a change, so that a poll reports it."""
        try:
            return self._file_stamps() | {"": self._document.content}
        except (OSError, ConfigError):
            return {"": ("unreachable", self._document.content)}

    def is_writing(self, paths: Iterable[str]) -> bool:
        if not self._path:
            return False
        folder = self._path if self._path.is_dir() else self._path.parent
        return LocalFolder(folder).is_writing(filter(None, paths))

    def fetch(self, stamps: Stamps | None) -> ModelFiles:
        if stamps is not None and stamps[""] != self._document.content:
            stamps = self._file_stamps() | {"": self._document.content}  # raises the reason
        try:
            files = self._fetch_folder(stamps)
        except OSError as error:
            problem = f"cannot read {self.label}: {error.strerror or error}"
            raise ConfigError(self._artifact.where.locate(problem)) from None
        return arrange(self._artifact, files, self._scratch)

    def _file_stamps(self) -> Stamps:
        if self._store:
            return self._store.whole().stamps()
        if not self._path:
            return {}
        if self._path.is_dir():
            return LocalFolder(self._path).stamps()
        status = self._path.stat()
        return {self._path.name: (status.st_size, status.st_mtime_ns, status.st_ctime_ns)}

    def _fetch_folder(self, stamps: Stamps | None) -> ModelFiles:
        name, label = self._artifact.name, self.label
        if self._path and self._path.is_dir():
            return LocalFolder(self._path).fetch(stamps)
        if self._store:
            files = self._store.whole().fetch(stamps)
        else:
            files = self._scratch.new_files(name, label, stamps or {})
            if self._path:
                (files.folder / self._path.name).symlink_to(self._path.resolve(strict=True))
        entries = [path for path in files.folder.iterdir() if is_model_name(path.name)]
        if len(entries) == 1 and entries[0].name.endswith(_ARCHIVES) and entries[0].is_file():
            unpacked = self._scratch.new_files(name, label, files.stamps)
            _unpack(entries[0], unpacked.folder)
            return unpacked
        return ModelFiles(files.folder, label, files.stamps, files)


def _unpack(archive: Path, folder: Path) -> None:
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as members:
                members.extractall(folder)
        else:
            unpack(archive, folder)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError):
        raise OSError("it is not a whole zip or tar archive") from None
    except (ValueError, RuntimeError) as error:  # a path that leads outside, or a password
        raise OSError(str(error)) from None
