"""The server's child processes: the fork server, the workers forked from it, and adopted orphans.

An orphan is a process that a model leaves running, such as a shell's background job.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import logging
import mmap
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyruntime
from pyruntime import worker
from pyruntime.common import syscalls
from pyruntime.common.affinity import unpin
from pyruntime.ipc import control
from pyruntime.worker import cleanup

log = logging.getLogger("pyruntime")

PYTHON = "python{}.{}".format(*sys.version_info)

# OpenBLAS and OpenMP spin after their work, which takes a core from the next step.
_QUIET_THREADS = {"OPENBLAS_THREAD_TIMEOUT": "4", "OMP_WAIT_POLICY": "PASSIVE"}
_CHECK_INTERVAL_S = 1  # while waiting for the fork server
_SLOW_AFTER_S = 30
# Linux's __WNOTHREAD. Orphans go to the main thread, and other threads wait for their own children.
_OF_THIS_THREAD = 0x20000000

# By pid, the children of the loop's thread whose exit status is needed. The rest are orphans.
own_children: weakref.WeakValueDictionary[int, Process | subprocess.Popen[bytes]] = (
    weakref.WeakValueDictionary()
)


class ForkServer:
    """The server's handle on `pyruntime.worker.fork_server`, which it starts again if need be.

    An embedded server cannot adopt its workers, as the program's own orphans would come with them.
    They then stay the fork server's children, and end with it.
    """

    def __init__(
        self,
        adopts_workers: bool,
        environment: Path | None = None,
        register: cleanup.Register | None = None,
    ) -> None:
        """With a `register`, the fork server outlives a killed server, to clean up after it."""
        self._register_fds = [register.fd] if register else []
        self.adopts_workers = adopts_workers
        if adopts_workers:
            syscalls.adopt_orphans()
        self._environment = environment
        self._start()

    def _start(self) -> None:
        """If it fails, as when descriptors are short, the next `fork` tries again."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours).setblocking(False)
            theirs.setblocking(True)  # whatever default timeout the program has set
            arguments = [str(os.getpid()), str(theirs.fileno()), str(int(self.adopts_workers))]
            arguments += map(str, self._register_fds)
            python = [sys.executable]
            variables = _QUIET_THREADS | dict(os.environ)
            if self._environment:
                python = [_interpreter_in(self._environment), "-B", "-s"]
                variables = _variables_in(self._environment, variables)
            self._process = subprocess.Popen(
                [*python, "-u", "-m", "pyruntime.worker.fork_server", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *self._register_fds],
                env=variables,
                start_new_session=not self.adopts_workers,  # Ctrl-C is for the program
            )
            on_failure.pop_all()
        self._requests = ours
        own_children[self._process.pid] = self._process
        unpin(self._process.pid)

    async def fork(self, fds: Sequence[int]) -> None:
        """Ask for a worker with copies of these descriptors. It reports on the first of them."""
        while True:
            if self._requests.fileno() < 0:
                self._start()
            try:
                return await self._send(control.FORK, fds)
            except ConnectionError:
                self.close()

    @contextlib.contextmanager
    def monitored(self) -> Iterator[None]:
        """Wraps a wait for the fork server: continues it if it is stopped, and warns if slow."""
        checking = asyncio.create_task(self._check_until_cancelled())
        try:
            yield
        finally:
            checking.cancel()

    async def _check_until_cancelled(self) -> None:
        for seconds in itertools.count(_CHECK_INTERVAL_S, _CHECK_INTERVAL_S):
            await asyncio.sleep(_CHECK_INTERVAL_S)
            pid = self._process.pid
            with contextlib.suppress(ChildProcessError):
                if os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG):
                    log.warning("process %d, which forks workers, had been stopped", pid)
                    self._process.send_signal(signal.SIGCONT)
            if seconds == _SLOW_AFTER_S:
                log.warning("process %d, which forks workers, is silent for %d s", pid, seconds)

    async def reap(self, pid: int) -> int:
        """The exit code of a worker that has ended, and was not adopted."""
        with contextlib.suppress(OSError), self.monitored():
            ours, theirs = socket.socketpair()
            with ours:
                ours.setblocking(False)
                with theirs:
                    await self._send(b"%d" % pid, [theirs.fileno()])
                if code := await asyncio.get_running_loop().sock_recv(ours, 32):
                    return int(code)
        return -signal.SIGKILL  # it died with its fork server

    async def _send(self, message: bytes, fds: Sequence[int]) -> None:
        while self._requests.fileno() >= 0:
            try:
                socket.send_fds(self._requests, [message], fds)
                return
            except BlockingIOError:
                await asyncio.sleep(0.01)
        raise ConnectionError("the fork server ended")

    def close(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.wait()


def packages_of(environment: Path) -> Path:
    return environment / "lib" / PYTHON / "site-packages"


def _interpreter_in(environment: Path) -> str:
    """The environment's own if it has one, because that finds conda's libraries."""
    own = environment / "bin" / PYTHON
    return str(own) if os.access(own, os.X_OK) else sys.executable


def _variables_in(environment: Path, variables: dict[str, str]) -> dict[str, str]:
    """See `worker/environment_path/sitecustomize.py`."""
    standard = Path(os.__file__).parent
    setting = {
        "interpreter": [str(Path(_interpreter_in(environment)).parent), *sys.version_info[:2]],
        "packages": str(packages_of(environment)),
        "servers_packages": [
            one
            for one in sys.path
            if Path(one) not in (standard, standard / "lib-dynload", Path.cwd())
            and Path(one).is_dir()
        ],
        "pyruntime_folders": list(pyruntime.__path__),
    }
    hook = str(Path(worker.__file__).with_name("environment_path"))
    return {key: variables[key] for key in variables.keys() - {"PYTHONHOME"}} | {
        "PATH": os.pathsep.join([str(environment / "bin"), *os.get_exec_path()]),
        "PYTHONPATH": os.pathsep.join(filter(None, [hook, variables.get("PYTHONPATH")])),
        "PYRUNTIME_ENVIRONMENT": json.dumps(setting),
    }


class Process:
    """A worker process. When it ends, the rest of its process group is killed."""

    def __init__(self, pid: int, fork_server: ForkServer) -> None:
        self.pid = pid
        self._fork_server = fork_server
        self._has_ended = False
        self._killed_as = ""
        self._loop = asyncio.get_running_loop()
        # Describes how it ended. A pidfd tells when, since a model's child may hold its sockets.
        self.ending: asyncio.Future[str] = self._loop.create_future()
        self._pidfd = syscalls.pidfd_open(pid)
        self._loop.add_reader(self._pidfd, self.wait)
        own_children[pid] = self

    def heap_bytes(self) -> int:
        """Its resident memory that is in no file and not in the pool."""
        if self._has_ended:
            return 0
        _, resident, shared, *_ = Path(f"/proc/{self.pid}/statm").read_text().split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE

    def kill(self, ending: str = "") -> None:
        """`ending`, if given, is reported instead of the signal."""
        if not self._has_ended:
            self._killed_as = self._killed_as or ending
            syscalls.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def kill_as_corrupt(self, problem: str) -> None:
        log.error("killing worker %d, because %s", self.pid, problem)
        self.kill()

    def wait(self) -> None:
        """Reaps it, once it has ended."""
        if self._has_ended:
            return
        self._has_ended = True
        self._loop.remove_reader(self._pidfd)
        os.close(self._pidfd)
        # Before the wait, while the group's id cannot be anybody else's.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        if self._fork_server.adopts_workers:
            self._end(os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]))
        else:
            self._reaping = self._loop.create_task(self._reap_by_fork_server())

    async def _reap_by_fork_server(self) -> None:
        self._end(await self._fork_server.reap(self.pid))

    def _end(self, code: int) -> None:
        if code >= 0:
            self.ending.set_result(f"exited with status {code}")
        elif code == -signal.SIGKILL and self._killed_as:
            self.ending.set_result(self._killed_as)
        else:
            self.ending.set_result(f"was killed by signal {-code} ({signal.strsignal(-code)})")


@contextlib.contextmanager
def reaping_orphans() -> Iterator[None]:
    """Reaps on every SIGCHLD. The loop must run on the main thread."""
    loop = asyncio.get_running_loop()
    # uvloop's add_signal_handler refuses this signal.
    signal.signal(signal.SIGCHLD, lambda *_: loop.call_soon_threadsafe(_reap))
    signal.siginterrupt(signal.SIGCHLD, False)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _reap() -> None:
    flags = os.WEXITED | os.WNOHANG | os.WNOWAIT | _OF_THIS_THREAD
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, flags):
            if child := own_children.pop(ended.si_pid, None):
                child.wait()
            else:
                os.waitpid(ended.si_pid, 0)
