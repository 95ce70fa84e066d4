"""Keeps the files that a version was loaded from, so that a restarted worker gets the same ones.

Small files are copied. Large ones are only held open, which costs nothing and outlasts their
removal or replacement, but not their being overwritten. Everything here blocks.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pyruntime.config.errors import ConfigError
from pyruntime.repository.sources.layout import belongs_to, stamps_of_version
from pyruntime.repository.sources.model_source import (
    LocalFolder,
    ModelFiles,
    Scratch,
    is_incidental,
)

COPIED_BYTES = 64 << 20  # of one version
_MOST_COPIED = 2000
_MOST_HELD = 32  # each takes a descriptor


@dataclass
class _File:
    status: os.stat_result
    fd: int | None = None  # where its bytes are kept, if they are
    offset: int | None = None  # within that file, if they were copied

    def is_unchanged(self, now: os.stat_result) -> bool:
        """A file's ctime also changes with its name or owner, so it counts only for a copy."""
        then = self.status
        is_touched = self.offset is not None and now.st_ctime_ns != then.st_ctime_ns
        fields = ("st_ino", "st_size", "st_mtime_ns")
        return not is_touched and all(getattr(now, one) == getattr(then, one) for one in fields)


class Snapshot:
    def __init__(self, files: ModelFiles, version: int, scratch: Scratch) -> None:
        self._files = files
        self._version = version
        self._scratch = scratch
        self._kept: dict[str, _File] = {}
        self._live: list[str] = []  # paths that are not kept, but always read from the real folder
        self._restored: dict[frozenset[str], ModelFiles] = {}  # by what had changed
        self._restoring = threading.Lock()  # replacing a copy would remove its folder
        self._open_files = contextlib.ExitStack()
        weakref.finalize(self, self._open_files.close).atexit = False
        stamps = stamps_of_version(LocalFolder(files.folder).stamps(), version)
        self._folders = [p for p in stamps if stamps[p] is None and (files.folder / p).is_dir()]
        for path in stamps.keys() - self._folders:
            if (files.folder / path).is_file() and os.access(files.folder / path, os.R_OK):
                self._kept[path] = _File((files.folder / path).stat())
            else:
                self._live.append(path)
        self._keep_bytes()

    def exclude_written_files(self) -> None:
        """Call it once the version has loaded. Files that the model itself wrote stay live."""
        for path in self._changed():
            del self._kept[path]
            self._live.append(path)

    def folder(self) -> Path:
        """The model's folder, or a restored copy if it has changed. Raises ConfigError, OSError."""
        if not (changed := frozenset(self._changed())):
            return self._files.folder
        with self._restoring:
            if changed not in self._restored:
                self._restored[changed] = self._restore(changed)
            return self._restored[changed].folder

    def _keep_bytes(self) -> None:
        """The copies share one file that has no name. Without room for it, files are held open."""
        paths = sorted(self._kept, key=lambda p: (p.count("/"), self._kept[p].status.st_size))
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as pack:
            self._open_files.callback(os.close, copies := os.dup(pack.fileno()))
            end = 0
            for path in paths[:_MOST_COPIED]:
                file = self._kept[path]
                if end + file.status.st_size <= COPIED_BYTES:
                    with (self._files.folder / path).open("rb") as source:
                        _copy(source.fileno(), 0, file.status.st_size, copies)
                    file.fd, file.offset = copies, end
                    end += file.status.st_size
        for path in [path for path in paths if self._kept[path].fd is None][:_MOST_HELD]:
            held = self._kept[path].fd = os.open(self._files.folder / path, os.O_RDONLY)
            self._open_files.callback(os.close, held)

    def _changed(self) -> list[str]:
        def is_same(path: str, file: _File) -> bool:
            try:
                return file.is_unchanged((self._files.folder / path).stat())
            except (FileNotFoundError, NotADirectoryError):
                return False

        return [path for path, file in self._kept.items() if not is_same(path, file)]

    def _restore(self, changed: frozenset[str]) -> ModelFiles:
        real, label = self._files.folder, self._files.label
        for path in sorted(changed):
            file = self._kept[path]
            is_copied = file.offset is not None
            if file.fd is None or not (is_copied or file.is_unchanged(os.fstat(file.fd))):
                raise ConfigError(
                    f"{label}/{path} has been overwritten since version {self._version} loaded, "
                    "and was too large to keep a copy of; restart the server, or reload the "
                    "model if --model-control-mode allows that"
                )
        copy = self._scratch.new_files(real.name, label, {}, self._files)
        for path in self._folders:
            (copy.folder / path).mkdir()
        for path, file in self._kept.items():
            if file.fd is None or (file.offset is None and path not in changed):
                (copy.folder / path).symlink_to(real / path)
                continue
            with (copy.folder / path).open("wb") as target:
                _copy(file.fd, file.offset or 0, file.status.st_size, target.fileno())
                os.fchmod(target.fileno(), file.status.st_mode & 0o777)
        for path in (*self._live, *self._others()):
            (copy.folder / path).symlink_to(real / path)
        return copy

    def _others(self) -> Iterator[str]:
        """Paths that are not part of the version, but that it may reach from its folder."""
        real = self._files.folder
        yield from (f"../{one.name}" for one in real.parent.glob("*") if one != real)
        for prefix in ("", *(f"{one}/" for one in self._folders)):
            for name in {one.name for one in (real / prefix).glob("*")} - {"__pycache__"}:
                if is_incidental(name) or not belongs_to(prefix + name, self._version):
                    yield prefix + name


def _copy(source: int, offset: int, size: int, target: int) -> None:
    end = offset + size
    while offset < end:
        if not (sent := os.sendfile(target, source, offset, end - offset)):
            raise OSError("a file shrank while it was copied")
        offset += sent
