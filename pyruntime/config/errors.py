"""How a fault in a model's configuration is reported."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from pathlib import Path

from pyruntime.config.files import config_path

_MOST_PROBLEMS = 10
_MOST_CHOICES = 20


class ConfigError(Exception):
    """A model's configuration or layout is wrong. Each line names a file and one problem."""


def refuse(folder: Path, problems: Iterable[str]) -> None:
    """Raise if there are any problems with the configuration of the model in `folder`."""
    path = config_path(folder)
    if lines := [f"{path}: {problem}" for problem in itertools.islice(problems, _MOST_PROBLEMS)]:
        raise ConfigError("\n".join(lines))


def choices(wrong: str, names: Iterable[str]) -> str:
    """What would work in place of `wrong`, as the end of a message."""
    import difflib  # slow to import, and only errors need it

    known = sorted(names)
    by_folded = {name.casefold(): name for name in known}
    if close := difflib.get_close_matches(wrong.casefold(), by_folded, n=1):
        return f"did you mean {by_folded[close[0]]!r}?"
    if not known:
        return "there are none"
    listed = ", ".join(map(repr, known[:_MOST_CHOICES]))
    return f"use one of {listed}{', ...' if len(known) > _MOST_CHOICES else ''}"
