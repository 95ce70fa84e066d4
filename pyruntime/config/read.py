"""Reads config.pbtxt and label files, and converts a configuration to and from its JSON form."""

import codecs
import stat
import struct
from collections.abc import Mapping, MutableSequence
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor

from pyruntime.config.errors import ConfigError, at, refuse
from pyruntime.config.files import config_path, fill_backend
from pyruntime.config.schema import Message, ModelConfig
from pyruntime.config.text_parser import parse

MAX_CONFIG_BYTES = 1 << 20
_MAX_LABEL_BYTES = 64 << 20


def read_config(folder: Path) -> ModelConfig:
    """The configuration of the model in `folder`, with what its name and file names imply."""
    config, syntax_errors = parse(read_text(config_path(folder)) or "")
    refuse(folder, syntax_errors)
    refuse(folder, identify(config, folder))
    return config


def read_text(path: Path) -> str | None:
    """None if there is no such file. A broken link is an error."""
    try:
        if not path.exists() and not path.is_symlink():
            return None
        _check_size(path, MAX_CONFIG_BYTES)
        # Comments may be in any encoding. Elsewhere the parser refuses bytes that are not UTF-8.
        return path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def _check_size(path: Path, limit: int) -> None:
    """Before the file is read. Raises ConfigError or OSError."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # a pipe or a device may have no end
        raise ConfigError(f"{path}: it is not a regular file")
    if status.st_size > limit:
        raise ConfigError(f"{path}: {status.st_size} bytes is over the limit of {limit}")


def identify(config: ModelConfig, folder: Path) -> list[str]:
    """Fill in the name and the backend from the folder, and return any problems."""
    try:
        fill_backend(config, folder)
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None
    written, config.name = config.name, folder.name
    if written in ("", folder.name):
        return []
    found = f"name is {written!r}, but the model's folder is {folder.name!r}"
    return [at(f"{found}; make them equal, or leave name out", "name")]


def to_dict(config: ModelConfig) -> dict[str, Any]:
    """Triton's JSON form: snake_case, with defaults, enums by name and every integer a number."""
    return {
        field.name: _to_plain(field, getattr(config, field.name))
        for field in config.DESCRIPTOR.fields
        if not field.has_presence or config.HasField(field.name)
    }


def _to_plain(field: Message, value: Any) -> Any:
    if isinstance(value, Mapping):
        entry = field.message_type.fields_by_name["value"]
        return {str(key): _to_plain(entry, value[key]) for key in sorted(value)}
    if isinstance(value, MutableSequence):
        return [_to_plain(field, item) for item in value]
    if field.message_type:
        return to_dict(value)
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    if field.type == FieldDescriptor.TYPE_FLOAT:  # 0.1, not 0.10000000149
        short = float(f"{value:.6g}")
        return short if struct.pack("f", short) == struct.pack("f", value) else value
    return value


def from_dict(plain: dict[str, Any]) -> ModelConfig:
    try:
        return json_format.ParseDict(plain, ModelConfig())
    except json_format.ParseError as error:
        raise ConfigError(f"the configuration of model {plain.get('name')!r}: {error}") from None


def read_labels(path: Path) -> list[bytes]:
    """A line's number is its class, so a blank line counts too. Raises ConfigError."""
    try:
        _check_size(path, _MAX_LABEL_BYTES)
        return path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the labels: {error.strerror}") from error
