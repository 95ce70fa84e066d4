"""What a model's configuration, or its model-settings.json, asks of `transformers`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common import model_settings
from pyruntime.backends.common.parameters import default_threads, given_in, thread_count
from pyruntime.common.huggingface_tasks import ALIASES, TASKS, Task


@dataclass(frozen=True)
class Settings:
    task_name: str  # as `transformers` knows it
    task: Task
    model: str  # a folder or a name on the hub
    tokenizer: str | None
    model_kwargs: dict[str, Any]
    max_length: int  # in tokens; 0 is the model's own
    device: int | str
    intra_op_threads: int  # 0 is PyTorch's choice, up to `most_threads`
    inter_op_threads: int  # likewise
    most_threads: int

    @classmethod
    def of(cls, config: Config, instance: Instance) -> Settings:
        given = _given(config)
        texts = {key: str(value) for key, value in given.items()}
        folder = instance.version_folder
        model = _locate(texts.get("pretrained_model"), folder) or _saved_model(config, folder)
        name = texts.get("task") or _task_of(model)
        name = ALIASES.get(name, name)
        device = texts.get("device", "cpu" if instance.device is None else str(instance.device))
        return cls(
            task_name=name + texts.get("task_suffix", "") if name == "translation" else name,
            task=TASKS[name],
            model=model,
            tokenizer=_locate(texts.get("pretrained_tokenizer"), folder),
            model_kwargs=model_settings.json_object("model_kwargs", given.get("model_kwargs", {})),
            max_length=int(texts.get("max_length", 0)),
            device=int(device) if device.removeprefix("-").isdecimal() else device,
            intra_op_threads=thread_count(texts, "intra_op_threads", default=0),
            inter_op_threads=thread_count(texts, "inter_op_threads", default=0),
            most_threads=default_threads(config),
        )


def _given(config: Config) -> dict[str, Any]:
    given = model_settings.settings_of(config)["parameters"]["extra"] | given_in(config)
    given.pop(model_settings.PARAMETER, None)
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
    """Never a name on the hub, or files that went missing would be replaced by a stranger's."""
    uri = model_settings.settings_of(config)["parameters"].get("uri") or ""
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
