"""Reaps the processes that the server adopts, such as those that a model's shell leaves running."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import weakref
from collections.abc import Iterator
from typing import Protocol

# Linux's __WNOTHREAD. Orphans go to the main thread, and other threads wait for their own children.
_OF_THIS_THREAD = 0x20000000


class Child(Protocol):
    pid: int

    def wait(self) -> object:
        """Reaps it, and keeps its status."""


_own_children: weakref.WeakValueDictionary[int, Child] = weakref.WeakValueDictionary()


def note_own(child: Child) -> None:
    """Registers a child of the loop's thread, so that reaping it keeps its exit status."""
    _own_children[child.pid] = child


@contextlib.contextmanager
def reaping() -> Iterator[None]:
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
            if child := _own_children.pop(ended.si_pid, None):
                child.wait()
            else:
                os.waitpid(ended.si_pid, 0)
