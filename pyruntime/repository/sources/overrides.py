"""What a load request may bring with it: a configuration, and the model's files."""

import contextlib
import errno
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath

from google.protobuf import json_format

from pyruntime.config.errors import ConfigError, refuse
from pyruntime.config.files import config_path, fill_backend
from pyruntime.config.read import MAX_CONFIG_BYTES, read_text
from pyruntime.config.schema import ModelConfig, parameters_of
from pyruntime.config.text_parser import parse
from pyruntime.repository.sources.model_source import contained

LABEL = "the config parameter"
FILE_PREFIX = "file:"
UPLOAD_FLAG = "--allow-model-upload=true"
# From `write_uploads`, for a name that is too long, or is both a file's and a folder's.
BAD_NAME_ERRORS = (errno.ENAMETOOLONG, errno.EEXIST, errno.ENOTDIR, errno.EISDIR)

_LONGEST_NAME_BYTES = 255
# By backend, the parameters that name code or let it run.
_CODE_PARAMETERS = {
    "huggingface": ("pretrained_model", "pretrained_tokenizer", "model_kwargs"),
    "pytorch": ("TORCH_COMPILE_OPTIONAL_PARAMETERS",),  # its options can name the compiler
    "tensorrt": ("version_compatible",),
}
_NAMES_A_FILE = re.compile(r"path|prefix|table_name")  # among an accelerator's parameters


def check_name(name: str) -> None:
    """A model's name is one folder's, so that it cannot lead out of the repository."""
    is_long = len(name.encode(errors="replace")) > _LONGEST_NAME_BYTES
    if is_long or "/" in name or not contained(name):
        raise ConfigError(
            "a model's name is the name of one folder in the repository, with no '/', "
            f"and at most {_LONGEST_NAME_BYTES} bytes"
        )


def parse_config(text: str) -> ModelConfig:
    if len(text) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{LABEL}: {len(text)} bytes is over the limit of {MAX_CONFIG_BYTES}")
    if not text.lstrip().startswith("{"):
        raise ConfigError(f"{LABEL}: expected a model's configuration as a JSON object")
    try:
        return json_format.Parse(text, ModelConfig())
    except (json_format.ParseError, RecursionError) as error:
        raise ConfigError(f"{LABEL}: {error}") from None


def write_uploads(uploads: Mapping[str, bytes], folder: Path) -> None:
    for key, content in uploads.items():
        if not key.startswith(FILE_PREFIX) or not contained(key.removeprefix(FILE_PREFIX)):
            raise ConfigError(
                f"{key[:200]!r} does not name a file within the model's folder; "
                f"expected a name such as '{FILE_PREFIX}1/model.onnx'"
            )
        path = folder / key.removeprefix(FILE_PREFIX)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def refuse_other_code(override: ModelConfig, folder: Path, config_name: str) -> None:
    """Raise if `override` would run or reach anything that the model's own does not."""
    own = None
    with contextlib.suppress(ConfigError):
        own, _ = parse(read_text(config_path(folder, config_name)) or "")
    own = own or ModelConfig()
    fill_backend(own, folder)
    allowed = _what_runs(own)
    other_code = (
        f"{setting} is {value!r}, but {allowed.get(setting, '')!r} in the repository; "
        f"changing which code runs needs {UPLOAD_FLAG}"
        for setting, value in _what_runs(override).items()
        if value and value != allowed.get(setting)
    )
    refuse(folder, other_code)
    other_files = (
        f"{setting} is {name!r}, which the repository's configuration does not name; "
        f"naming it in a load request needs {UPLOAD_FLAG}"
        for setting, name in sorted(set(_data_files(override)).difference(_data_files(own)))
        if name and _may_expose_a_file(setting, PurePath(name))
    )
    refuse(folder, other_files)


def _may_expose_a_file(setting: str, path: PurePath) -> bool:
    """Classification shows any label file to clients. The others must stay in their folders."""
    return setting == "label_filename" or path.is_absolute() or ".." in path.parts


def _data_files(config: ModelConfig) -> Iterator[tuple[str, str]]:
    for output in config.output:
        yield "label_filename", output.label_filename
    for sample in config.model_warmup:
        yield from (("input_data_file", one.input_data_file) for one in sample.inputs.values())
    for state in config.sequence_batching.state:
        yield from (("data_file", one.data_file) for one in state.initial_state)


def _what_runs(config: ModelConfig) -> dict[str, object]:
    parameters = parameters_of(config)
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    return {
        "backend": config.backend,
        "runtime": config.runtime,
        "default_model_filename": config.default_model_filename,
        "cc_model_filenames": dict(config.cc_model_filenames),
        "op_library_filename": list(config.model_operations.op_library_filename),
        "EXECUTION_ENV_PATH": parameters.get("EXECUTION_ENV_PATH", ""),
        "model_settings": parameters.get("model_settings", ""),  # it names a class, or a pickle
        **{key: parameters.get(key, "") for key in _CODE_PARAMETERS.get(config.backend, ())},
        **{
            f"{key} of {one.name}": value  # plug-ins to load, and caches to read and write
            for one in accelerators
            for key, value in one.parameters.items()
            if _NAMES_A_FILE.search(key)
        },
    }
