"""Reads a pipeline's settings from config.pbtxt or model-settings.json, and opens it.

One whose weights or tokenizer files are missing is refused: `transformers` itself would fill those
in with random weights or an empty vocabulary.
"""

import re
from pathlib import Path
from typing import Any

import transformers

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.parameters import Parameters, json_object, mlserver_settings
from pyruntime.common.huggingface_tasks import ALIASES, TASKS

_MAX_NAMES_SHOWN = 4
_STUB_TOKENS = 2  # a tokenizer without files has at most this many ordinary tokens
# Checkpoints often leave these out: features are taken before a bare model's pooler, and only
# training masks speech.
_UNUSED = re.compile(r"^pooler\.|masked_spec_embed$")
_TASKS_WITHOUT_TRUNCATION = ("table-question-answering", "question-answering")


class HuggingFaceSettings:
    def __init__(self, config: Config, instance: Instance) -> None:
        given = mlserver_settings(config)["parameters"]["extra"] | Parameters.of(config)
        given = {key: value for key, value in given.items() if value is not None}
        texts = Parameters({key: str(value) for key, value in given.items()})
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
        self.intra_op_threads = texts.thread_count("intra_op_threads")
        self.inter_op_threads = texts.thread_count("inter_op_threads")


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
    saved = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    architectures = saved.architectures or []
    for name, task in TASKS.items():
        if any(one.endswith(task.architectures) for one in architectures):
            return name
    raise LoadError(
        f"the task of a model of class {architectures} cannot be told; set the parameter 'task', "
        "for example to 'text-classification'"
    )


def open_pipeline(settings: HuggingFaceSettings) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        transformers.pipelines.check_task(settings.task_name)
    except KeyError:
        raise LoadError(
            f"transformers {transformers.__version__} has no task {settings.task_name!r}; "
            "for the tasks that version 5 dropped, run pip install 'transformers<5'"
        ) from None
    model_kwargs = dict(settings.model_kwargs)
    # `pipeline` passes these on itself, and would otherwise pass them twice.
    own = {key: model_kwargs.pop(key) for key in ("revision", "dtype") if key in model_kwargs}
    try:
        pipeline = transformers.pipeline(
            settings.task_name,
            model=settings.model,
            tokenizer=settings.tokenizer,
            device=settings.device,
            trust_remote_code=model_kwargs.pop("trust_remote_code", False),
            model_kwargs=model_kwargs,
            **own,
        )
    except OSError as error:
        raise LoadError(f"cannot load {settings.model!r}: {error}") from None
    _check_weights(pipeline.model, settings)
    tokenizer = pipeline.tokenizer
    if tokenizer is not None and len(tokenizer) - len(tokenizer.all_special_ids) <= _STUB_TOKENS:
        raise LoadError(
            f"{settings.tokenizer or settings.model!r} lacks its tokenizer's files, such as "
            "tokenizer.json; save them there, or set the parameter 'pretrained_tokenizer'"
        )
    if settings.max_length:
        _set_max_length(tokenizer, settings)
    return pipeline


def _check_weights(model: Any, settings: HuggingFaceSettings) -> None:
    """A model that was saved for another task gets random weights where it has none."""
    saved_as = model.config.architectures or []
    if type(model).__name__ in saved_as or hasattr(model, "peft_config"):  # an adapter adds some
        return
    # A pipeline does not report missing weights, so these few models are loaded a second time.
    _, found = type(model).from_pretrained(
        settings.model, output_loading_info=True, **settings.model_kwargs
    )
    if missing := sorted(key for key in found["missing_keys"] if not _UNUSED.search(key)):
        raise LoadError(
            f"{settings.model!r} was saved as {saved_as}, and has no weights for "
            f"{', '.join(sorted(missing, key=len)[:_MAX_NAMES_SHOWN])}, so its answers would be "
            f"random; choose a model that was trained for {settings.task_name}, or another task"
        )


def _set_max_length(tokenizer: Any, settings: HuggingFaceSettings) -> None:
    if settings.task.medium != "text" or settings.task_name in _TASKS_WITHOUT_TRUNCATION:
        raise LoadError(f"parameter 'max_length' is not for {settings.task_name}; remove it")
    if settings.max_length > tokenizer.model_max_length:
        raise LoadError(
            f"parameter 'max_length' is {settings.max_length}, but the model takes at most "
            f"{tokenizer.model_max_length} tokens"
        )
    tokenizer.model_max_length = settings.max_length
