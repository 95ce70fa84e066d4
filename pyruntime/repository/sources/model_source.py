"""The interface to wherever a model's files are kept, its local form, and temporary copies."""

from __future__ import annotations

import asyncio
import errno
import fcntl
import gc
import os
import shutil
import signal
import stat
import tempfile
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pyruntime.config.errors import ConfigError
from pyruntime.worker import cleanup

_TIDY_AFTER_S = 0.1

# For each path within a model's folder, something that changes whenever the file does.
Stamps = dict[str, object]


@dataclass(frozen=True, eq=False)
class ModelFiles:
    """A model's folder on this machine. A temporary copy is removed when this object is."""

    folder: Path
    label: str  # the folder as the user knows it
    stamps: Stamps
    source: ModelFiles | None = None  # what the folder's links lead to, which must last as long

    def label_of(self, path: Path) -> str:
        return f"{self.label}/{path.relative_to(self.folder)}"


class ModelSource(Protocol):
    """One model of a repository. Its methods block, and raise OSError."""

    @property
    def label(self) -> str: ...

    def stamps(self) -> Stamps: ...

    def is_writing(self, paths: Iterable[str]) -> bool:
        """Whether any of these files is known to be unfinished."""
        return False

    def fetch(self, stamps: Stamps | None) -> ModelFiles:
        """`stamps` are the current ones, or None if nothing will be compared with them."""


def is_incidental(name: str) -> bool:
    """Whether a file is an editor's or a tool's, so that a change to it causes no reload."""
    return name.startswith(".") or name.endswith("~") or name == "__pycache__"


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    @property
    def label(self) -> str:
        return str(self.path)

    def stamps(self) -> Stamps:
        stamps: Stamps = {}
        # Links may form loops, so one is followed only to a folder that its version has not seen.
        folders = [("", {self.path.stat().st_ino})]
        for prefix, seen in folders:
            for entry in os.scandir(self.path / prefix):
                if is_incidental(entry.name):
                    continue
                path = prefix + entry.name
                stamps[path] = None
                try:
                    status = entry.stat()
                except OSError:  # a broken link, or gone since it was listed
                    continue
                if not stat.S_ISDIR(status.st_mode):
                    stamps[path] = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                elif not (entry.is_symlink() and status.st_ino in seen):
                    own = seen if prefix else seen.copy()
                    own.add(status.st_ino)
                    if os.access(entry, os.R_OK | os.X_OK):
                        folders.append((f"{path}/", own))
        return stamps

    def is_writing(self, paths: Iterable[str]) -> bool:
        return any(is_open_for_writing(self.path / path) for path in paths)

    def fetch(self, stamps: Stamps | None) -> ModelFiles:
        return ModelFiles(self.path, self.label, stamps or {})


@dataclass(frozen=True)
class BrokenSource:
    """A source that is listed, but always fails to load, with this reason."""

    label: str
    reason: str
    is_file: bool = False  # a manifest, listed by its path since the names in it are unknown

    def stamps(self) -> Stamps:
        return {"": self.reason}

    def is_writing(self, paths: Iterable[str]) -> bool:
        return False

    def fetch(self, stamps: Stamps | None) -> ModelFiles:
        raise ConfigError(self.reason)


def is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease on such a file. Only the file's owner and root can ask."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            # A writer who comes during the lease is announced by a signal. This one is ignored.
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        finally:
            os.close(fd)
    except OSError as error:
        return error.errno == errno.EAGAIN and not _is_on_network(path)
    return False


def _is_on_network(path: Path) -> bool:
    """NFS and SMB refuse leases on files that nobody is writing, too."""
    device = path.stat().st_dev
    for mount in Path("/proc/self/mountinfo").read_bytes().splitlines():
        if mount.split()[2] == b"%d:%d" % (os.major(device), os.minor(device)):
            return mount.partition(b" - ")[2].startswith((b"nfs", b"cifs", b"smb"))
    return False


class Scratch:
    """The private temporary folder for downloads and uploads. It is made when first needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._root: str | None = None

    def new_files(
        self, name: str, label: str, stamps: Stamps, source: ModelFiles | None = None
    ) -> ModelFiles:
        """An empty folder for the model `name`."""
        with self._lock:
            if self._root is None:
                self._root = tempfile.mkdtemp(cleanup.folder_suffix(), prefix="pyruntime-")
                self._remove = weakref.finalize(self, _remove_own, self._root, os.getpid())
            holder = tempfile.mkdtemp(dir=self._root)
        files = ModelFiles(Path(holder, name), label, stamps, source)
        weakref.finalize(files, _remove_later, holder).atexit = False
        files.folder.mkdir()
        return files

    def tidy(self) -> None:
        """Schedules a garbage collection, since a failure's traceback may keep a copy alive."""
        if self._root is not None:
            asyncio.get_running_loop().call_later(_TIDY_AFTER_S, gc.collect)

    def close(self) -> None:
        if self._root is not None:
            self._remove()


def _remove_own(folder: str, maker_pid: int) -> None:
    """Does nothing in a forked child of a program that embeds the server."""
    if os.getpid() == maker_pid:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_later(folder: str) -> None:
    threading.Thread(target=shutil.rmtree, args=(folder, True), daemon=True).start()


def contained(relative: str) -> bool:
    """Whether a path from outside, joined to a folder, names something within that folder."""
    parts = relative.split("/")
    return "\0" not in relative and not any(part in ("", ".", "..") for part in parts)
