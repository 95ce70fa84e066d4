"""Reads a settings file that a flag names, which may be a pipe or far too large."""

from pathlib import Path


def read_small_text(path: str, max_bytes: int) -> str | None:
    """None if the file is larger. Raises OSError, and UnicodeDecodeError unless it is UTF-8."""
    with Path(path).open("rb") as file:
        content = file.read(max_bytes + 1)
    return None if len(content) > max_bytes else content.decode("utf-8-sig")
