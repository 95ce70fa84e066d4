"""The files in a model's folder, and the backend and platform that each model file implies."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from pyruntime.config.schema import ModelConfig

INITIAL_STATE_FOLDER = "initial_state"
ENSEMBLE = "ensemble"  # a platform with no backend

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")  # fits an int64


class Format(NamedTuple):
    backend: str
    platform: str
    filename: str


# In the order that Triton tries them. Formats that no backend here runs are listed too, so that
# the error for such a model can name the backend that it needs.
FORMATS = (
    Format("tensorflow", "tensorflow_savedmodel", "model.savedmodel"),
    Format("tensorflow", "tensorflow_graphdef", "model.graphdef"),
    Format("tensorrt", "tensorrt_plan", "model.plan"),
    Format("onnxruntime", "onnxruntime_onnx", "model.onnx"),
    Format("openvino", "", "model.xml"),
    Format("pytorch", "pytorch_libtorch", "model.pt"),
    Format("pytorch", "torch_aoti", "model.pt2"),
    Format("python", "", "model.py"),
    *(Format("sklearn", "", f"model.{suffix}") for suffix in ("joblib", "pkl", "pickle")),
    *(Format("xgboost", "", f"model.{suffix}") for suffix in ("bst", "json", "ubj")),
    Format("lightgbm", "", "model.txt"),
)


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


def fill_backend(config: ModelConfig, folder: Path) -> None:
    """Fill in whichever of backend, platform and default_model_filename are empty, if possible."""
    if config.platform == ENSEMBLE or config.HasField("ensemble_scheduling"):
        return
    if found := _find_format(config, folder):
        config.backend = config.backend or found.backend
        config.platform = config.platform or found.platform
        config.default_model_filename = config.default_model_filename or found.filename


def _find_format(config: ModelConfig, folder: Path) -> Format | None:
    formats = [one for one in FORMATS if config.backend in ("", one.backend)]
    by_platform = [one for one in formats if config.platform and config.platform == one.platform]
    by_filename = [one for one in formats if config.default_model_filename == one.filename]
    if named := by_platform or by_filename:
        return named[0]
    if config.backend:
        return next(iter(formats), None)
    if config.platform or config.default_model_filename:
        return None
    for version in version_numbers(folder):
        for one in formats:
            if (folder / str(version) / one.filename).exists():
                return one
    # Last, a model named like "scale.mybackend" says which backend it wants.
    backend = folder.name.partition(".")[2]
    return Format(backend, "", f"model.{backend}") if backend else None
