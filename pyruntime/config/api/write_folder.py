"""`add_model`, which writes a model's folder from the config classes."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format

from pyruntime.config.api import batchers, models
from pyruntime.config.api.field_checks import data_type, expect, expect_at_least
from pyruntime.config.api.models import EnsembleConfig, ModelConfig
from pyruntime.config.errors import ConfigError
from pyruntime.config.files import ENSEMBLE, FORMATS, INITIAL_STATE_FOLDER, config_path
from pyruntime.config.read import from_dict, identify
from pyruntime.config.rules import backends
from pyruntime.config.text_parser import parse
from pyruntime.config.validation import general_problems

Plain = dict[str, Any]  # the schema's JSON form, where None leaves a field unset
# Puts a file in one of the model's subfolders, and gives its name there.
Attach = Callable[[str | Path, str], str]


def add_model(
    model_repository_path: str | Path,
    model_name: str,
    config: ModelConfig | EnsembleConfig,
    model_path: str | Path | None = None,
    model_version: int = 1,
) -> Path:
    """Write a model's folder into a repository, and return it.

    `model_path` is the model's file, or a folder with all that its version needs. Files that are
    there already stay, unless these replace them. On a ConfigError, the model is left as it was.
    """
    expect("model_name", model_name, str)
    if not model_name or model_name.startswith(".") or "/" in model_name:
        raise ConfigError(
            f"model_name is {model_name!r}; it must be a folder's name, with no / or leading dot"
        )
    expect("config", config, ModelConfig, EnsembleConfig)
    expect("model_path", model_path, str, Path, None)
    expect_at_least("model_version", model_version, 0)
    folder = Path(model_repository_path, model_name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Beside the folder, so that files move in whole and a polling server never reads half of one.
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        staged = Path(scratch, model_name)
        version = staged / str(model_version)
        version.mkdir(parents=True)
        if model_path is not None:
            config = _copy_model(Path(model_path), config, version)
        _write_config(config, staged)
        _move_in(staged, folder)
    return folder


def _copy_model(source: Path, config: ModelConfig | EnsembleConfig, version: Path) -> ModelConfig:
    """Returns the configuration, with the file's name if the backend would look for another."""
    subject = f"model {version.parent.name!r}: model_path {str(source)!r}"
    if isinstance(config, EnsembleConfig):
        raise ConfigError(f"{subject} is of no use, as an ensemble has no files; leave it out")
    if not source.exists():
        raise ConfigError(f"{subject} does not exist")
    if source.resolve() in version.resolve().parents:
        raise ConfigError(f"{subject} holds the repository; give only the model's own files")
    if source.is_dir():
        is_saved_model = (source / "saved_model.pb").is_file()
        inner = (config.default_model_filename or "model.savedmodel") if is_saved_model else ""
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, _within(version, inner), ignore=ignored, dirs_exist_ok=True)
        return config
    usual = [one.filename for one in FORMATS if one.backend == config.backend]
    name = f"model{source.suffix}"
    if usual and name not in (*usual, "model.py"):
        name = usual[0]
    target = _within(version, config.default_model_filename or name)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    if config.default_model_filename or name in usual[:1]:
        return config
    return dataclasses.replace(config, default_model_filename=name)


def _within(version: Path, filename: str) -> Path:
    if Path(filename).is_absolute() or ".." in Path(filename).parts:
        raise ConfigError(
            f"model {version.parent.name!r}: default_model_filename {filename!r} is outside the "
            "version's folder; give the source as model_path, and only a name here"
        )
    return version / filename


def _write_config(config: ModelConfig | EnsembleConfig, folder: Path) -> None:
    """With the files that it names. Whether a machine can run the model is not checked."""

    def refuse(problems: Iterable[str]) -> None:
        if lines := [f"model {folder.name!r}: {problem}" for problem in problems]:
            raise ConfigError("\n".join(lines))

    attached: dict[tuple[Path, str], str] = {}

    def attach(file: str | Path, subfolder: str) -> str:
        source = Path(file)
        if not source.is_file():
            refuse([f"there is no file {str(source)!r} to copy into the model's folder"])
        key = (source.resolve(), subfolder)
        if key not in attached:
            target = _free_path(folder / subfolder / source.name)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(source, target)
            attached[key] = target.name
        return attached[key]

    config_path(folder).touch()  # so that no attachment takes its name
    message = from_dict({"name": folder.name} | _encode(config, attach))
    text = text_format.MessageToString(message, as_utf8=True, use_short_repeated_primitives=True)
    text += config.extra
    written, syntax_errors = parse(text)
    refuse(f"extra: {error}" for error in syntax_errors)
    refuse([*identify(written, folder), *backends.selection_problems(written)])
    refuse(general_problems(written, folder))
    config_path(folder).write_text(text, encoding="utf-8")


def _free_path(path: Path) -> Path:
    """Files of one name, from different folders, each get a name of their own."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(one for one in itertools.chain([path], numbered) if not one.exists())


def _move_in(staged: Path, folder: Path) -> None:
    if not folder.exists():
        staged.rename(folder)
        return
    # The configuration goes last, so that it never names a file that is still to come.
    for path in sorted(staged.iterdir(), key=lambda one: one == config_path(staged)):
        if path.is_dir():
            _move_in(path, folder / path.name)
        else:
            path.replace(folder / path.name)


def _encode(config: ModelConfig | EnsembleConfig, attach: Attach) -> Plain:
    plain = {
        "max_batch_size": config.max_batch_size,
        "input": [_tensor(one, attach) for one in config.inputs],
        "output": [_tensor(one, attach) for one in config.outputs],
        "response_cache": {"enable": True} if config.response_cache else None,
    }
    if isinstance(config, ModelConfig):
        return plain | _model(config, attach)
    steps = {"step": _plain(config.steps), "max_inflight_requests": config.max_inflight_requests}
    return plain | {"platform": ENSEMBLE, "ensemble_scheduling": steps}


def _model(config: ModelConfig, attach: Attach) -> Plain:
    plain: Plain = {
        "backend": config.backend,
        "default_model_filename": config.default_model_filename,
        "instance_group": _plain(config.instance_groups),
        "parameters": {key: {"string_value": text} for key, text in config.parameters.items()},
        "model_transaction_policy": {"decoupled": True} if config.decoupled else None,
        "model_warmup": [
            {
                "name": name,
                "batch_size": sample.batch_size,
                "count": sample.iterations,
                "inputs": {key: _warmup_input(one, attach) for key, one in sample.inputs.items()},
            }
            for name, sample in config.warmup.items()
        ],
    }
    if isinstance(config.batcher, batchers.DynamicBatcher):
        plain["dynamic_batching"] = _plain(config.batcher)
    elif config.batcher:
        plain["sequence_batching"] = _sequence_batcher(config.batcher, attach)
    return plain


def _tensor(tensor: models.TensorSpec, attach: Attach) -> Plain:
    plain = _fields(tensor)
    if tensor.reshape is not None:
        plain["reshape"] = {"shape": plain["reshape"]}
    if labels := plain.pop("label_filename", None):
        plain["label_filename"] = attach(labels, "")
    return plain


def _warmup_input(tensor: models.ModelWarmupInput, attach: Attach) -> Plain:
    plain = _fields(tensor, "input_data_type", "input_data_file")
    if tensor.input_data_file:
        return plain | {"input_data_file": attach(tensor.input_data_file, "warmup")}
    is_zero = tensor.input_data_type is models.ModelWarmupInputDataType.ZERO
    return plain | {"zero_data" if is_zero else "random_data": True}


def _sequence_batcher(batcher: batchers.SequenceBatcher, attach: Attach) -> Plain:
    is_oldest = isinstance(batcher.strategy, batchers.SequenceBatcherStrategyOldest)
    return _fields(batcher, "strategy", "control_inputs", "states") | {
        "oldest" if is_oldest else "direct": _plain(batcher.strategy),
        "control_input": [
            {"name": one.input_name, "control": _plain(one.controls)}
            for one in batcher.control_inputs
        ],
        "state": [_state(one, attach) for one in batcher.states],
    }


def _state(state: batchers.SequenceBatcherState, attach: Attach) -> Plain:
    plain: Plain = _fields(state, "initial_states") | {"initial_state": []}
    for one in state.initial_states:
        initial = {"data_type": plain["data_type"]} | _fields(one, "zero_data", "data_file")
        if one.data_file:
            initial["data_file"] = attach(one.data_file, INITIAL_STATE_FOLDER)
        else:
            initial["zero_data"] = True
        plain["initial_state"].append(initial)
    return plain


def _fields(value: Any, *skipped: str) -> Plain:
    """All of a dataclass's fields, so that a new one cannot be forgotten."""
    names = (field.name for field in dataclasses.fields(value) if field.name not in skipped)
    plain = {name: _plain(getattr(value, name)) for name in names}
    if "shape" in plain:
        plain["dims"] = plain.pop("shape")
    if (dtype := plain.pop("dtype", None)) is not None:
        plain["data_type"] = data_type(dtype)
    return plain


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return _fields(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
