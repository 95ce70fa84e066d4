"""The Python environments that models name in EXECUTION_ENV_PATH. Each has its own fork server."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pyruntime.common.tasks import cancel_all, off_loop, spawn
from pyruntime.supervisor.process import PYTHON, ForkServer, own_children, packages_of
from pyruntime.worker import cleanup

PARAMETER = "EXECUTION_ENV_PATH"

_MODEL_FOLDER = "$$TRITON_MODEL_DIRECTORY"
_LINGER_S = 10.0  # how long an unused one is kept: longer than the pause before a restart


class Environment:
    """Shared by every worker that names the same path, while its contents stay the same."""

    def __init__(self, path: Path, adopts_workers: bool) -> None:
        self._adopts_workers = adopts_workers
        self.users = 0
        self.expiry: asyncio.TimerHandle | None = None
        self._unpacked: Path | None = None
        self._fork_server: ForkServer | None = None
        self._opening = asyncio.create_task(self._open(path))

    @property
    def has_failed(self) -> bool:
        return self._opening.done() and self._fork_server is None

    async def fork_server(self) -> ForkServer:
        """Raises OSError if the environment cannot be used."""
        return await asyncio.shield(self._opening)

    async def close(self) -> None:
        await cancel_all([self._opening])
        if self._fork_server:
            self._fork_server.close()
        if self._unpacked:
            await asyncio.to_thread(shutil.rmtree, self._unpacked, ignore_errors=True)

    async def _open(self, path: Path) -> ForkServer:
        if not path.is_dir():
            suffix = cleanup.folder_suffix()
            self._unpacked = Path(tempfile.mkdtemp(suffix, prefix="pyruntime-environment-"))
            await _unpack(path, self._unpacked)
            path = self._unpacked
        if not packages_of(path).is_dir():
            found = [one.parent.name for one in path.glob("lib/python*/site-packages")]
            if not found:
                raise OSError(f"it has no lib/{PYTHON}/site-packages at its top")
            raise OSError(
                f"it is for {max(found, key=len)}, but the server runs on {PYTHON}; build it with "
                "that version, or run the server on the environment's"
            )
        self._fork_server = ForkServer(self._adopts_workers, path)
        return self._fork_server


class Environments:
    def __init__(self, adopts_workers: bool) -> None:
        self._adopts_workers = adopts_workers
        self._open: dict[Environment, object] = {}  # each with what identifies its contents
        self._closing: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def using(self, parameter: str, model_folder: Path) -> Iterator[Environment]:
        """Raises OSError if there is no such path."""
        path = Path(os.path.realpath(parameter.replace(_MODEL_FOLDER, str(model_folder))))
        status = (packages_of(path) if packages_of(path).is_dir() else path).stat()
        key = (path, status.st_ctime_ns, status.st_size)
        same = (one for one, its in self._open.items() if its == key and not one.has_failed)
        environment = next(same, None) or Environment(path, self._adopts_workers)
        self._open[environment] = key
        environment.users += 1
        if environment.expiry:
            environment.expiry.cancel()
        try:
            yield environment
        finally:
            environment.users -= 1
            if not environment.users:
                loop = asyncio.get_running_loop()
                environment.expiry = loop.call_later(_LINGER_S, self._discard, environment)

    async def close(self) -> None:
        for environment in list(self._open):
            self._discard(environment)
        await asyncio.gather(*self._closing)

    def _discard(self, environment: Environment) -> None:
        if self._open.pop(environment, None):
            spawn(environment.close(), self._closing)


async def _unpack(archive: Path, folder: Path) -> None:
    command = (sys.executable, "-m", "pyruntime.worker.unpack", str(os.getpid()), archive, folder)
    # Not an asyncio subprocess, for which the loop would take over SIGCHLD.
    process = subprocess.Popen(command, stderr=subprocess.PIPE)
    own_children[process.pid] = process
    try:
        _, stderr = await off_loop(process.communicate)
    finally:
        process.kill()
        process.wait()
    if process.returncode:
        why = stderr.decode(errors="replace").strip() or f"status {process.returncode}"
        raise OSError(f"it cannot be unpacked: {why}")
