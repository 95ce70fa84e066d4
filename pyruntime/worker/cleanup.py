"""Cleans up after a server that was killed and so could not do it itself.

The kernel ends the workers then, but not the processes that their models started, and it leaves the
temporary folders. So the server keeps a list of both in a `Register`. The fork server outlives it,
and calls `clear`.
"""

import contextlib
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path

from pyruntime.common import syscalls

_TOKEN = os.urandom(6).hex()  # pids repeat among containers, which may share a temporary folder
_REMOVAL_TRIES = 10


def folder_suffix() -> str:
    """The suffix of each temporary folder, named "pyruntime-...", that this process makes."""
    return f"-{_TOKEN}-{os.getpid()}"


class Register:
    """A file in memory, with one line: the folders' suffix, and the workers' process groups."""

    def __init__(self) -> None:
        self.fd = syscalls.memfd_create("pyruntime-cleanup")
        self.note(())

    def note(self, groups: Iterable[int]) -> None:
        if self.fd >= 0:  # a fork may end after the server has closed
            os.pwrite(self.fd, " ".join([folder_suffix(), *map(str, groups)]).encode() + b"\n", 0)

    def close(self) -> None:
        os.close(self.fd)
        self.fd = -1


def clear(register_fd: int) -> None:
    import shutil  # workers do not need these
    import tempfile

    suffix, *groups = os.pread(register_fd, 1 << 20, 0).partition(b"\n")[0].decode().split()
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(int(group), signal.SIGKILL)
    with contextlib.suppress(FileNotFoundError):  # there is no folder for temporary files
        for folder in Path(tempfile.gettempdir()).glob(f"pyruntime-*{suffix}"):
            for _ in range(_REMOVAL_TRIES):  # a process that is still dying may add to it
                shutil.rmtree(folder, ignore_errors=True)
                if not folder.exists():
                    break
                time.sleep(0.1)
