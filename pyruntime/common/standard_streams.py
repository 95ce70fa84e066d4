"""Keeps descriptors 0 to 2 in use. If shared memory got one, a `print` would write into it."""

import os


def open_closed_streams() -> None:
    """Each standard stream that is closed becomes /dev/null."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
