"""Process settings that make a worker end when the server does, and not before."""

from __future__ import annotations

import contextlib
import os
import select
import signal

from pyruntime.worker import syscalls

FORK = b"f"  # asks the fork server for a worker; any other message is a pid for it to reap

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def adopt_orphans() -> None:
    """Make this process, the server, the parent of workers whose own parent has ended."""
    syscalls.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent_pid: int) -> None:
    """Have the kernel kill this process when its parent ends, whatever it is doing then."""
    syscalls.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


class Parent:
    """Tells when the parent process has ended. A socket cannot: its forks may hold that open."""

    def __init__(self, pid: int) -> None:
        self._pidfd: int | None = None
        with contextlib.suppress(ProcessLookupError):
            self._pidfd = syscalls.pidfd_open(pid)
        if os.getppid() != pid:
            self.close()

    def wait_readable(self, *fds: int) -> bool:
        """Waits until one of `fds` is readable. Returns False if the parent has ended."""
        if self._pidfd is None:
            return False
        ready = select.poll()
        for fd in (self._pidfd, *fds):
            ready.register(fd, select.POLLIN)
        return self._pidfd not in dict(ready.poll())

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
        self._pidfd = None


def leave_group() -> None:
    """Survive a signal to the server's whole process group, which `timeout` or a shell sends."""
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)


def become_child_of(server_pid: int) -> None:
    """Fork, and go on in the child once the server has adopted it, in a process group of its own.

    The server can then learn how the worker ended, and kill whatever the model started.
    """
    middle = syscalls.pidfd_open(os.getpid())
    if os.fork():
        os._exit(0)
    os.setpgid(0, 0)
    ended = select.poll()
    ended.register(middle, select.POLLIN)
    ended.poll()
    os.close(middle)
    die_with(server_pid)


def stay_child_of(fork_server_pid: int) -> None:
    """In place of `become_child_of`, under a server that cannot adopt its workers."""
    os.setpgid(0, 0)
    die_with(fork_server_pid)


def leave_signals_to_server() -> None:
    """Survive a stop signal sent to every process at once, so that the server can drain."""
    # Not SIG_IGN, which the programs that a model runs would inherit.
    for number in _STOP_SIGNALS:
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # nohup's
            signal.signal(number, _do_nothing)


def _do_nothing(*_: object) -> None:
    pass


def forget_inherited_signals() -> None:
    """The program that embeds the server may block signals, or have the kernel reap for it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def restore_signals_in_children() -> None:
    """Let `multiprocessing` terminate the processes that a model forks."""

    # Blocked across the fork, because a child may be terminated before it has run at all.
    def block() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def restore() -> None:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) is _do_nothing:  # and not a handler of the model's
                usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                signal.signal(number, usual)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


def set_title(title: str) -> None:
    """Name the process for `top` and `ps -o comm`, which show 15 bytes."""
    syscalls.prctl(_PR_SET_NAME, os.fsencode(title))
