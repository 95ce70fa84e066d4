"""Reads a pipeline's task, model and options from config.pbtxt or model-settings.json."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.parameters import (
    MLSERVER_SETTINGS,
    default_threads,
    json_object,
    mlserver_settings,
    read_thread_count,
    string_parameters,
)
from pyruntime.common.huggingface_tasks import ALIASES, TASKS


class HuggingFaceSettings:
    def __init__(self, config: Config, instance: Instance) -> None:
        given = _given(config)
        texts = {key: str(value) for key, value in given.items()}
        folder = instance.version_folder
        self.model = _locate(texts.get("pretrained_model"), folder) or _saved_model(config, folder)
        name = texts.get("task") or _task_of(self.model)
        name = ALIASES.get(name, name)
        self.task_name = name + texts.get("task_suffix", "") if name == "translation" else name
        self.task = TASKS[name]
        self.tokenizer = _locate(texts.get("pretrained_tokenizer"), folder)
        self.model_kwargs = json_object("model_kwargs", given.get("model_kwargs", {}))
        self.max_length = int(texts.get("max_length", 0))  # in tokens; 0 is the model's own
        device = texts.get("device", "cpu" if instance.device is None else str(instance.device))
        self.device = int(device) if device.removeprefix("-").isdecimal() else device
        self.intra_op_threads = read_thread_count(texts, "intra_op_threads", default=0)
        self.inter_op_threads = read_thread_count(texts, "inter_op_threads", default=0)
        self.max_threads = default_threads(config)  # applies where those two are 0


def _given(config: Config) -> dict[str, Any]:
    given = mlserver_settings(config)["parameters"]["extra"] | string_parameters(config)
    given.pop(MLSERVER_SETTINGS, None)
    return {key: value for key, value in given.items() if value is not None}


def _locate(name: str | None, folder: Path) -> str | None:
    """A path from the version's folder if there is one, or else a name on the hub."""
    if not name:
        return None
    if (folder / name).exists():
        return str(folder / name)
    if name.startswith((".", "/")):
        raise LoadError(f"{folder / name}: no such folder")
    return name


def _saved_model(config: Config, folder: Path) -> str:
    """The local model's folder. It never falls back to the hub, which could have a stranger's."""
    uri = mlserver_settings(config)["parameters"].get("uri") or ""
    folder /= uri.removeprefix("file://")
    if not (folder / "config.json").is_file() and not (folder / "adapter_config.json").is_file():
        found = f"{folder} holds no config.json" if folder.is_dir() else f"{folder}: no such folder"
        raise LoadError(
            f"{found}; put the saved model there, or set the parameter 'pretrained_model' to a "
            "model's name on the hub"
        )
    return str(folder)


def _task_of(model: str) -> str:
    from transformers import AutoConfig  # slow

    architectures = AutoConfig.from_pretrained(model, trust_remote_code=False).architectures or []
    for name, task in TASKS.items():
        if any(one.endswith(task.architectures) for one in architectures):
            return name
    raise LoadError(
        f"the task of a model of class {architectures} cannot be told; set the parameter 'task', "
        "for example to 'text-classification'"
    )
