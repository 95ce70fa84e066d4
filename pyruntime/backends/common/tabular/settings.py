"""Reads the settings of a scikit-learn or XGBoost model, and chooses its default batching."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from pathlib import Path

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.parameters import (
    MLSERVER_SETTINGS,
    mlserver_settings,
    read_thread_count,
    string_parameters,
)
from pyruntime.backends.common.row_independence import report_unbatched

_REQUESTS_IN_A_BATCH = 64
_NOT_MODELS = ("model-settings.json", "settings.json")


class OutputStyle(enum.Enum):
    """Which server's names and shapes the outputs follow."""

    PLAIN = ""
    KSERVE = "kserve"
    MLSERVER = "mlserver"


class TabularSettings:
    def __init__(self, config: Config, instance: Instance, suffixes: Sequence[str]) -> None:
        """`suffixes` are those that the model's file may have. The first is the default."""
        given = string_parameters(config)
        parameters = mlserver_settings(config)["parameters"]
        named = config["default_model_filename"]
        uri = (parameters.get("uri") or "").removeprefix("file://")
        path = instance.version_folder / (uri or named)
        if not uri and named == f"model{suffixes[0]}" and not path.exists():
            path = instance.version_folder
        self.path = path if path.is_file() else _model_in(path, suffixes)
        self.default_method = given.get("predict_fn") or parameters["extra"].get("predict_fn", "")
        is_mlserver = MLSERVER_SETTINGS in given and not config["output"]
        self.style = OutputStyle(given.get("answers_as", "mlserver" if is_mlserver else ""))
        self.content_type = parameters.get("content_type") or ""  # for a request that names none
        self.threads = read_thread_count(given, "thread_count", default=1)


def with_batching(
    config: Config, row_mixing_part: Callable[[], str | None] = lambda: None
) -> Config:
    """Turns on dynamic batching by default, unless `row_mixing_part` names one in the model."""
    size, is_schemaless = config["max_batch_size"], not config["input"]
    # With declared tensors, max_batch_size alone only limits the rows of one request.
    is_asked = config.keys() & {"dynamic_batching", "sequence_batching"} or (is_schemaless and size)
    if is_schemaless and not size:
        size = _REQUESTS_IN_A_BATCH
    if size > 1 and not is_asked and (part := row_mixing_part()):
        report_unbatched(config, f"its {part} may look across rows")
        return config
    config["max_batch_size"] = size
    if size > 1 and "sequence_batching" not in config:
        config.setdefault("dynamic_batching", {})
    return config


def _model_in(folder: Path, suffixes: Sequence[str]) -> Path:
    """The file named `model`, or else the only one with such a suffix."""
    if not folder.is_dir():
        raise LoadError(f"found no {folder}; put the model there, or name the right file")
    for suffix in suffixes:
        if (path := folder / f"model{suffix}").is_file():
            return path
    found = [
        path
        for path in sorted(folder.iterdir())
        if path.suffix in suffixes and path.name not in _NOT_MODELS and path.name[0] != "."
    ]
    if len(found) != 1:
        names = ", ".join(path.name for path in found) or "none"
        raise LoadError(
            f"{folder} must hold model{suffixes[0]}, or just one file that ends in "
            f"{' or '.join(suffixes)}; found {names}"
        )
    return found[0]
