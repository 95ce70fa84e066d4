"""What a configuration asks of the `sklearn` and `xgboost` backends."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.model_settings import PARAMETER, settings_of
from pyruntime.backends.common.parameters import given_in, thread_count
from pyruntime.backends.common.row_independence import report_unbatched

_REQUESTS_IN_A_BATCH = 64
_NOT_MODELS = ("model-settings.json", "settings.json")


class Style(enum.Enum):
    """Whose names and shapes the outputs have."""

    PLAIN = ""
    KSERVE = "kserve"
    MLSERVER = "mlserver"


@dataclass(frozen=True)
class Settings:
    path: Path
    default_method: str  # empty for the model's own
    style: Style
    content_type: str  # of a request that names none
    threads: int

    @classmethod
    def of(cls, config: Config, instance: Instance, suffixes: Sequence[str]) -> Settings:
        """`suffixes` are those of the model's file. The first is that of the default name."""
        given = given_in(config)
        parameters = settings_of(config)["parameters"]
        style = given.get(
            "answers_as", "mlserver" if PARAMETER in given and not config["output"] else ""
        )
        named = config["default_model_filename"]
        uri = (parameters.get("uri") or "").removeprefix("file://")
        path = instance.version_folder / (uri or named)
        if not uri and named == f"model{suffixes[0]}" and not path.exists():
            path = instance.version_folder
        return cls(
            path=path if path.is_file() else _model_in(path, suffixes),
            default_method=given.get("predict_fn") or parameters["extra"].get("predict_fn", ""),
            style=Style(style),
            content_type=parameters.get("content_type") or "",
            threads=thread_count(given, "thread_count", default=1),
        )


def completed(config: Config, suspect: Callable[[], str | None] = lambda: None) -> Config:
    """`suspect` names a part of the model that may look across rows, if it has one."""
    size, is_open = config["max_batch_size"], not config["input"]
    # With declared tensors the size is also the most rows of one request, so it asks for nothing.
    is_asked = config.keys() & {"dynamic_batching", "sequence_batching"} or (is_open and size)
    if is_open and not size:
        size = _REQUESTS_IN_A_BATCH
    if size > 1 and not is_asked and (part := suspect()):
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
