"""The paths in a model's folder: its configuration and its versions."""

from __future__ import annotations

import os
import re
from pathlib import Path

INITIAL_STATE_FOLDER = "initial_state"

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")  # fits an int64


def config_path(folder: Path, config_name: str = "") -> Path:
    """`config_name` is that of --model-config-name."""
    if config_name and (chosen := folder / "configs" / f"{config_name}.pbtxt").exists():
        return chosen
    return folder / "config.pbtxt"


def leads_outside(relative: str | Path) -> bool:
    """Whether a path that a configuration names leaves the folder that it starts from."""
    return os.path.normpath(relative).partition("/")[0] in ("", "..")


def version_numbers(folder: Path) -> list[int]:
    """The versions that have a folder, ascending."""
    named = (path for path in folder.iterdir() if _VERSION.fullmatch(path.name))
    return sorted(int(path.name) for path in named if path.is_dir())
