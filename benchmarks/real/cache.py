"""Keeps weights, inputs and the rivals' Python environments outside the checkout."""

from __future__ import annotations

import fcntl
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pyruntime/bench")
# What the steps run on. Each rival gets the versions that pyruntime has here.
LIBRARIES = ("numpy", "onnxruntime", "pillow", "scikit-learn", "tokenizers", "xgboost-cpu")


def built(name: str, recipe: str, build: Callable[[Path], object]) -> Path:
    """A folder that `build` fills, once for each recipe."""
    folder = FOLDER / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            print(f"Preparing {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            (folder / "complete").touch()
    return folder


def pinned(libraries: Sequence[str] = LIBRARIES) -> list[str]:
    """As requirements, at the versions that this Python has."""
    return [f"{name}=={importlib.metadata.version(name)}" for name in libraries]


def environment(name: str, requirements: Sequence[str]) -> Path:
    """A virtual environment that has these."""

    def install(folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        pip = [sys.executable, "-m", "pip", f"--python={folder / 'bin/python'}"]
        subprocess.run([*pip, "install", "--quiet", "--no-compile", *requirements], check=True)

    return built(name, " ".join([sys.version, *requirements]), install)
