"""Worker processes: forking them from the template, and learning how they end."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

from pyruntime.worker import lifetime

# OpenBLAS and OpenMP spin after their work, which starves the next step of a core.
_QUIET_THREADS = {"OPENBLAS_THREAD_TIMEOUT": "4", "OMP_WAIT_POLICY": "PASSIVE"}


class Template:
    """The server's handle on `pyruntime.worker.template`, which it starts again if need be."""

    def __init__(self) -> None:
        lifetime.adopt_orphans()
        self._start()

    def _start(self) -> None:
        self._requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._requests.setblocking(False)
        with theirs:
            arguments = [str(os.getpid()), str(theirs.fileno())]
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "pyruntime.worker.template", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_QUIET_THREADS | dict(os.environ),
            )

    async def fork(self, fds: Sequence[int]) -> None:
        """Ask for a worker with copies of these descriptors. It reports on the first of them."""
        while True:
            try:
                socket.send_fds(self._requests, [b"f"], fds)
                return
            except BlockingIOError:
                await asyncio.sleep(0.01)
            except ConnectionError:
                self.close()
                self._start()

    def close(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.wait()


class Process:
    """A worker that the server has adopted. Whatever it started ends with it."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._loop = asyncio.get_running_loop()
        # Words for how it ended. Sockets cannot tell: a model's child may hold them open.
        self.ending: asyncio.Future[str] = self._loop.create_future()
        self._pidfd = os.pidfd_open(pid)
        self._loop.add_reader(self._pidfd, self._reap)

    def kill(self) -> None:
        if not self.ending.done():
            signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def _reap(self) -> None:
        self._loop.remove_reader(self._pidfd)
        os.close(self._pidfd)
        # Before the wait, while the group's id cannot be anybody else's.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self._reap_group()
        if code >= 0:
            self.ending.set_result(f"exited with status {code}")
        else:
            self.ending.set_result(f"was killed by signal {-code} ({signal.strsignal(-code)})")

    def _reap_group(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-self.pid, os.WNOHANG)[0]:
                pass
            self._loop.call_later(0.1, self._reap_group)
