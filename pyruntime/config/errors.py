"""ConfigError, and the helpers that say which field is wrong and what would work."""

import enum
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pyruntime.config.files import config_path

_MAX_PROBLEMS = 100  # of one model
_MAX_CHOICES = 20

# Leads to a field: a name, then an index if the field repeats, or `(key,)` if it is a map.
_Step = str | int | tuple[str]
FieldPath = tuple[_Step, ...]


class DeferredCheck(enum.Enum):
    """A check that cannot be decided yet, by what may still make it pass."""

    COMPLETION = enum.auto()  # the model's `auto_complete_config`, or its engine
    MACHINE = enum.auto()  # files, a backend or a GPU that another machine may have


class Problem(str):
    """One error or warning about a configuration, with the field that it is about."""

    field: FieldPath = ()
    position: str = ""  # ":LINE:COLUMN", from the parser
    deferral: DeferredCheck | None = None


def at(text: str, *field: _Step, deferral: DeferredCheck | None = None) -> Problem:
    """Makes a Problem about `field`. If `text` is a Problem, its own field is relative to that."""
    inner = text if isinstance(text, Problem) else Problem()
    problem = Problem(text)
    problem.field = (*field, *inner.field)
    problem.position = inner.position
    problem.deferral = deferral or inner.deferral
    return problem


def within(problems: Iterable[str], prefix: str, *field: _Step) -> Iterator[Problem]:
    """Turns the problems of a nested message into problems of the message that holds it."""
    for inner in map(at, problems):
        yield at(prefix + inner, *field, *inner.field, deferral=inner.deferral)


class ConfigError(Exception):
    """A model's configuration or layout is wrong. Each line names a file and one problem."""

    def __init__(
        self, message: str, problems: Sequence[Problem] = (), deferral: DeferredCheck | None = None
    ) -> None:
        super().__init__(message)
        self.deferral = deferral
        self.problems = problems  # for `ConfigFile.explain`, if they are in the configuration


def refuse(folder: Path, problems: Iterable[str]) -> None:
    """Raise if there are any problems with the configuration of the model in `folder`."""
    if found := [at(problem) for problem in itertools.islice(problems, _MAX_PROBLEMS)]:
        path = config_path(folder)
        raise ConfigError("\n".join(f"{path}{one.position}: {one}" for one in found), found)


def as_utf8(text: str) -> str:
    """With escapes for the bytes of a file's name or contents that did not decode."""
    return text.encode(errors="backslashreplace").decode()


def closest(wrong: str, names: Iterable[str], likeness: float = 0.6) -> str | None:
    import difflib  # slow to import, and only errors need it

    by_folded = {name.casefold(): name for name in sorted(names)}
    close = difflib.get_close_matches(wrong.casefold(), by_folded, n=1, cutoff=likeness)
    return by_folded[close[0]] if close else None


def choices(wrong: str, names: Iterable[str]) -> str:
    """What would work in place of `wrong`, as the end of a message."""
    known = sorted(names)
    if close := closest(wrong, known):
        return f"did you mean {close!r}?"
    if not known:
        return "there are none"
    listed = ", ".join(map(repr, known[:_MAX_CHOICES]))
    return f"use one of {listed}{', ...' if len(known) > _MAX_CHOICES else ''}"
