"""What a `storageUri` leads to: a folder, an archive or one file, here or at a URL."""

from __future__ import annotations

import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from pyruntime.graphs.documents import Part
from pyruntime.repository.sources.layout import is_model_name
from pyruntime.repository.sources.model_source import Files, Folder, Scratch, Stamps
from pyruntime.repository.sources.remote import RemoteStore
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


class Storage:
    """Its methods block, and raise OSError."""

    def __init__(self, uri: str, base: Path, scratch: Scratch) -> None:
        """A path is relative to `base`. An empty `uri` is a folder with nothing in it."""
        self._scratch = scratch
        uri = uri.removeprefix("file://")
        self._store = RemoteStore(uri, scratch) if "://" in uri else None
        self._path = (base / uri).absolute() if uri and not self._store else None
        # A URL's query may be its signature.
        self.label = self._store.label.partition("?")[0] if self._store else str(self._path or "")

    def stamps(self) -> Stamps:
        if self._store:
            return self._store.whole().stamps()
        if not self._path:
            return {}
        if self._path.is_dir():
            return Folder(self._path).stamps()
        status = self._path.stat()
        return {self._path.name: (status.st_size, status.st_mtime_ns, status.st_ctime_ns)}

    def is_writing(self, paths: Iterable[str]) -> bool:
        if not self._path:
            return False
        return Folder(self._path if self._path.is_dir() else self._path.parent).is_writing(paths)

    def fetch(self, name: str, label: str, stamps: Stamps | None) -> Files:
        """Always a folder."""
        if self._path and self._path.is_dir():
            return Folder(self._path).fetch(stamps)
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
        return Files(files.folder, label, files.stamps, files)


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
