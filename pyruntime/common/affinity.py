"""Keeps the CPU handoff (csrc/ipc/cpu_handoff.h) from pinning the threads and processes we start.

A worker may narrow the loop's thread to one core at any moment, until the loop next reads its
channel. A thread or process that is started meanwhile would inherit that for life.
"""

import contextlib
import os

_usable = os.sched_getaffinity(0)


def note_usable() -> None:
    """Records the calling thread's cores as the server's. An embedding program may set them."""
    global _usable
    _usable = os.sched_getaffinity(0)


def unpin(pid: int = 0) -> None:
    """Let a new process, or else the calling thread, run on all the server's cores."""
    with contextlib.suppress(OSError):  # the process has ended, or those cores were taken away
        os.sched_setaffinity(pid, _usable)
