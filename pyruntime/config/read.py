"""Reads a configuration from config.pbtxt, and converts it to and from its JSON form."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping, MutableSequence
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format
from google.protobuf.descriptor import FieldDescriptor

from pyruntime.config.errors import ConfigError, choices, refuse
from pyruntime.config.files import config_path
from pyruntime.config.formats import fill_backend
from pyruntime.config.schema import Message, ModelConfig

MAX_CONFIG_BYTES = 1 << 20


def read_config(folder: Path) -> ModelConfig:
    """The configuration of the model in `folder`, with what its name and file names imply."""
    path = config_path(folder)
    try:
        # A broken link is an error, not an absent file.
        config = _parse(path) if path.exists() or path.is_symlink() else ModelConfig()
        fill_backend(config, folder)
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None
    config.name = config.name or folder.name
    if config.name != folder.name:
        found = f"name is {config.name!r}, but the model's folder is {folder.name!r}"
        refuse(folder, [f"{found}; make them equal, or leave name out"])
    return config


def _parse(path: Path) -> ModelConfig:
    if (size := path.stat().st_size) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path}: {size} bytes is over the limit of {MAX_CONFIG_BYTES}")
    # Comments may be in any encoding. Elsewhere the parser refuses bytes that are not UTF-8.
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    try:
        return text_format.Parse(text, ModelConfig())
    except text_format.ParseError as error:
        line, column = error.GetLine(), error.GetColumn()
        problem = str(error).removeprefix(f"{line}:{column} : ")
        source = text.split("\n")[(line or 1) - 1]
        problem = _explain(problem.removeprefix(f"'{source}': "))
        raise ConfigError(f"{path}:{line}:{column}: {problem}") from None


def _explain(problem: str) -> str:
    """The parser's complaint, with what would work where that is known."""
    pool = ModelConfig.DESCRIPTOR.file.pool
    if found := re.fullmatch(r'Message type "(.+)" has no field named "(.+)"\.', problem):
        message = pool.FindMessageTypeByName(found[1])
        hint = choices(found[2], message.fields_by_name)
        return f"{message.name} has no field {found[2]!r}; {hint}"
    if found := re.fullmatch(r'Enum type "(.+)" has no value named (.+)\.', problem):
        enum = pool.FindEnumTypeByName(found[1])
        return f"{found[2]} is not a {enum.name}; {choices(found[2], enum.values_by_name)}"
    if re.search("[\0\udc80-\udcff]|surrogates not allowed", problem):
        return "this is not UTF-8 text; save the file as UTF-8"
    return problem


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
