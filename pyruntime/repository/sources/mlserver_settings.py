"""MLServer's model-settings.json, as a model's configuration."""

import functools
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyruntime.config.errors import ConfigError
from pyruntime.config.files import config_path
from pyruntime.config.read import read_text
from pyruntime.config.rules.backends import ENVIRONMENTS, SETTINGS, settings_problems
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs.manifest_document import Part
from pyruntime.repository.sources.layout import numbered_folders, stage
from pyruntime.repository.sources.model_source import ModelFiles, Scratch

FILENAME = "model-settings.json"
# The runtimes that a backend stands in for. Any other class runs on the `mlserver` backend.
IMPLEMENTATIONS = {
    "sklearn": "mlserver_sklearn.SKLearnModel",
    "xgboost": "mlserver_xgboost.XGBoostModel",
    "lightgbm": "mlserver_lightgbm.LightGBMModel",
    "huggingface": "mlserver_huggingface.HuggingFaceRuntime",
}

_LONGEST_BATCH_TIME_S = 3600
_MOST_DEPTH = 64


def in_repository_layout(
    name: str, files: ModelFiles, scratch: Scratch, config_name: str
) -> ModelFiles:
    """`files` themselves, unless it is a model-settings.json that describes the model."""
    if config_path(files.folder, config_name).exists() or not (found := find(files)):
        return files
    version, folder = found
    config = config_of(name, version, read(files, folder))
    return stage(name, files, scratch, {str(version): folder}, config)


def find(files: ModelFiles, wanted: int | None = None) -> tuple[int, Path] | None:
    """The version to serve and its folder. As in Seldon, settings at the top always win."""
    if (files.folder / FILENAME).exists():
        return wanted or 1, files.folder
    versions = numbered_folders(files.folder).items()
    found = [one for one in versions if wanted in (None, one[0]) and (one[1] / FILENAME).exists()]
    return found[-1] if found else None


def read(files: ModelFiles, folder: Path) -> Part:
    label = files.label_of(folder / FILENAME)
    try:
        settings = json.loads(read_text(folder / FILENAME) or "", object_pairs_hook=_once_each)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{label}:{error.lineno}:{error.colno}: not JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{label}: {error}") from None
    if _nests_deeper(settings, _MOST_DEPTH):
        raise ConfigError(f"{label}: nested more than {_MOST_DEPTH} deep")
    return Part(settings, label, {})


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} is repeated; keep one")
    return dict(pairs)


def _nests_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(one, levels - 1) for one in inner)


def config_of(
    name: str,
    version: int,
    settings: Part,
    extra: Mapping[str, Any] = {},
    implementation: str | None = None,
) -> ModelConfig:
    """`extra` is added to `parameters.extra`. `implementation` is for settings that name none."""
    implementation = settings["implementation"].text(implementation)
    config = ModelConfig(backend=_backend_of(implementation))
    parameters = settings["parameters"]
    for field in ("uri", "content_type"):
        parameters[field].text("")
    own_extra = {key: part.value for key, part in parameters["extra"].entries().items()}
    others = {key: part.value for key, part in parameters.entries().items()}
    for field in reversed(ENVIRONMENTS):
        others.pop(field, None)
        if path := parameters[field].text(""):
            path = str(Path("$$TRITON_MODEL_DIRECTORY", str(version), path))
            config.parameters["EXECUTION_ENV_PATH"].string_value = path
    merged = {
        **(settings.value or {}),
        "name": name,
        "implementation": implementation,
        "parameters": {**others, "extra": {**own_extra, **extra}},
    }
    for keys, problem in settings_problems(config.backend, merged):
        functools.reduce(Part.__getitem__, keys, settings).refuse(problem)
    config.parameters[SETTINGS].string_value = json.dumps(merged)

    size, time = settings["max_batch_size"].integer(0, high=2**31 - 1), settings["max_batch_time"]
    seconds = time.value or 0
    if type(seconds) not in (int, float) or not 0 <= seconds <= _LONGEST_BATCH_TIME_S:
        time.refuse(f"it must be a number of seconds, from 0 to {_LONGEST_BATCH_TIME_S}")
    if size > 1 and seconds:
        config.max_batch_size = size
        config.dynamic_batching.max_queue_delay_microseconds = round(seconds * 1e6)
    return config


def _backend_of(implementation: str) -> str:
    """A runtime's class may also be named through the module that defines it."""
    parts = implementation.split(".")
    backends = {known: backend for backend, known in IMPLEMENTATIONS.items()}
    return backends.get(f"{parts[0]}.{parts[-1]}", "mlserver")
