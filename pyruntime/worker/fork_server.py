"""The fork server: the process from which workers are forked, so that none has to import NumPy.

`supervisor/process.py` starts it, and sends it each new worker's descriptors. It must never touch
CUDA or gRPC, which do not survive a fork. It makes a worker end when the server does, not before.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import select
import signal
import socket
import sys
import types
from pathlib import Path

from pyruntime.common import syscalls
from pyruntime.ipc import child_rpc, control
from pyruntime.worker import cleanup, main

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(server_pid: int, requests_fd: int, server_adopts: int, register_fd: int = -1) -> list[int]:
    """Fork a worker when asked. Returns only in a worker, with its descriptors."""
    own_pid = os.getpid()
    requests = socket.socket(fileno=requests_fd)
    if register_fd < 0:
        syscalls.die_with(server_pid)
    server = _open_parent(server_pid)
    _leave_signals_to_server()
    _prepare_interpreter()
    gc.freeze()  # so that a worker's collections do not dirty the pages that it shares
    while server is not None and server not in _wait_readable(server, requests_fd):
        message, fds, _, _ = socket.recv_fds(requests, 32, control.MOST_FDS)
        if not message:
            _wait_readable(server)  # until the server has ended
            break
        if message != control.FORK:
            _reap(int(message), *fds)
            continue
        if child := os.fork():
            for fd in fds:
                os.close(fd)
            if server_adopts:
                os.waitpid(child, 0)
            continue
        requests.close()
        os.close(server)
        if register_fd >= 0:
            os.close(register_fd)
        if server_adopts:
            _become_child_of(server_pid)
        else:
            os.setpgid(0, 0)
            syscalls.die_with(own_pid)
        # NumPy 1 imports this with itself. Unseeded, sibling workers would draw the same numbers.
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        for fd in fds:
            os.set_inheritable(fd, False)  # `recv_fds` ignores MSG_CMSG_CLOEXEC
        _restore_signals_in_children()
        return fds
    if register_fd >= 0:
        cleanup.clear(register_fd)
    os._exit(0)


def _prepare_interpreter() -> None:
    """Hides from models how this process was started, and lets their children import pb_utils."""
    if sys.path[0] == str(Path.cwd()):
        del sys.path[0]  # where the server was started must not shadow a model's own modules
    sys.path.insert(0, str(Path(__file__).with_name("model_path")))
    sys.argv[:] = [""]
    sys.orig_argv[:] = [sys.executable]
    sys.modules["__main__"] = types.ModuleType("__main__")
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # the repository is the user's
    child_rpc.forget_inherited_worker()


def _reap(pid: int, answer_fd: int) -> None:
    """Sends a worker's exit code, or nothing if it was the child of an earlier fork server."""
    with socket.socket(fileno=answer_fd) as answer, contextlib.suppress(OSError):
        answer.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _open_parent(pid: int) -> int | None:
    """A pidfd, unless the parent has ended. A socket cannot tell: its forks may hold that open."""
    with contextlib.suppress(ProcessLookupError):
        pidfd = syscalls.pidfd_open(pid)
        if os.getppid() == pid:
            return pidfd
    return None


def _wait_readable(*fds: int) -> list[int]:
    """Returns those that are. A pidfd is readable once its process has ended."""
    waiting = select.poll()
    for fd in fds:
        waiting.register(fd, select.POLLIN)
    return [fd for fd, _ in waiting.poll()]


def _become_child_of(server_pid: int) -> None:
    """Fork, and go on in the child once the server has adopted it, in a process group of its own.

    The server can then learn how the worker ended, and kill whatever the model started.
    """
    middle = syscalls.pidfd_open(os.getpid())
    if os.fork():
        os._exit(0)
    os.setpgid(0, 0)
    _wait_readable(middle)
    os.close(middle)
    syscalls.die_with(server_pid)


def _leave_signals_to_server() -> None:
    """Survive a stop signal sent to every process at once, so that the server can drain."""
    if os.getpgrp() != os.getpid():  # `timeout` or a shell signals the server's whole group
        os.setpgid(0, 0)
    # Not SIG_IGN, which the programs that a model runs would inherit.
    for number in _STOP_SIGNALS:
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # nohup's
            signal.signal(number, _do_nothing)
    # The program that embeds the server may block signals, or have the kernel reap for it.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _do_nothing(*_: object) -> None:
    pass


def _restore_signals_in_children() -> None:
    """Let `multiprocessing` terminate the processes that a model forks."""
    # Blocked across the fork, because a child may be terminated before it has run at all.
    block = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, _STOP_SIGNALS)
    unblock = functools.partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def restore() -> None:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) is _do_nothing:  # and not a handler of the model's
                usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                signal.signal(number, usual)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


if __name__ == "__main__":
    main.run(*run(*map(int, sys.argv[1:])))
