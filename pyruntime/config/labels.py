"""Reads an output's `label_filename`."""

from __future__ import annotations

import codecs
from pathlib import Path

from pyruntime.config.errors import ConfigError
from pyruntime.config.read import check_size

_MAX_BYTES = 64 << 20


def read_labels(path: Path) -> list[bytes]:
    """A line's place in the file is its class, so a blank line counts too. Raises ConfigError."""
    try:
        check_size(path, _MAX_BYTES)
        return path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the labels: {error.strerror}") from error


def first_bad_line(labels: list[bytes]) -> int | None:
    """Of those that JSON could not hold. UTF-16 may pass for UTF-8, but for its zeros."""
    for number, label in enumerate(labels, 1):
        if b"\0" in label or label.decode(errors="replace").encode() != label:
            return number
    return None
