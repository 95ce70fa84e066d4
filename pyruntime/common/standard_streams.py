"""Keeps the numbers 0, 1 and 2 from going to shared memory, where a `print` would then write."""

from __future__ import annotations

import os


def open_closed_streams() -> None:
    """Each standard stream that is closed becomes /dev/null."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
