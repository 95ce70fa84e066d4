"""Reads `Server`'s keyword arguments as flags: `http_port=0` for `--http-port=0`."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from pathlib import Path

from pyruntime.options import Options
from pyruntime.options.flag_parser import Flag, ParsedFlags, UsageError, read_as
from pyruntime.options.flags import FLAGS
from pyruntime.options.resolve import ENDPOINTS, resolve_options

_FLAGS = {
    name.replace("-", "_"): flag for flag in FLAGS for name in (flag.name, flag.alias) if name
}
_FOLDERS = ("model-repository", "graph")  # read again later, when the program may have moved


def options_from_keywords(keywords: Mapping[str, object]) -> Options:
    """A list repeats its flag, and None leaves it out. Raises UsageError."""
    flags = ParsedFlags(FLAGS)
    for keyword, value in keywords.items():
        flag = _flag_for(keyword)
        for one in value if isinstance(value, list | tuple) else [value]:
            if one is not None:
                flags.all(flag.name).append(_read(keyword, flag, one))
    for name in ENDPOINTS:
        has_address = bool(flags.all(f"{name}-port") + flags.all(f"{name}-address"))
        flags.set_default(f"allow-{name}", has_address)
    # A platform's variables describe the program, unless this server is to answer the platform.
    is_hosted = flags.last("allow-sagemaker") or flags.last("allow-vertex-ai")
    return resolve_options(flags, os.environ if is_hosted else {})


def _flag_for(keyword: str) -> Flag:
    if keyword not in _FLAGS:
        hint = "".join(f"try {one}, or " for one in difflib.get_close_matches(keyword, _FLAGS, 1))
        raise UsageError(f"there is no option {keyword!r}; {hint}see pyruntime serve --help")
    if keyword.startswith("log_"):
        raise UsageError(
            f"{keyword} is only for the command; configure logging.getLogger('pyruntime') instead"
        )
    return _FLAGS[keyword]


def _read(keyword: str, flag: Flag, value: object) -> object:
    if flag.read is None:
        if not isinstance(value, bool):
            raise UsageError(f"{keyword}: found {value!r}; expected True or False")
        return value
    if not isinstance(value, str | int | float | os.PathLike):
        raise UsageError(
            f"{keyword}: found a {type(value).__name__}; expected a string, a number, a bool or "
            "a path, or a list of them"
        )
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if flag.name in _FOLDERS and text and "://" not in text:
        text = str(Path(text).absolute())
    return read_as(keyword, flag.read, text)
