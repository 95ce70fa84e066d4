"""How a flag is declared, and how a command line is parsed into the values of declared flags.

It knows no particular flag. fields.py and flags.py declare them, and resolve.py reads the result.
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pyruntime.options import values

Reader = Callable[[str], Any]


class UsageError(Exception):
    """The flags, or the environment variables that stand for them, are wrong."""


class Status(enum.Enum):
    HONOURED = "honoured"
    OWN = "pyruntime only"
    NO_EFFECT = "no effect"  # accepted, and reported once at start-up
    REFUSED = "refused"  # unless its value is false


class Flag(NamedTuple):
    name: str  # without the dashes
    status: Status
    read: Reader | None  # None takes no value
    note: str  # what it does, or why it is not honoured
    alias: str = ""


def _field(status: Status, name: str, read: Reader, default: Any, note: str) -> Any:
    """Adds the default to the note, unless the note explains it. A function computes a default."""
    if default not in (None, "") and "default" not in note:
        note = f"{note} (default: {values.to_text(default)})"
    metadata = {"flag": Flag(name, status, read, note)}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


# Each declares a dataclass field that a flag sets: one of Triton's, or one that Triton lacks.
triton_flag = functools.partial(_field, Status.HONOURED)
own_flag = functools.partial(_field, Status.OWN)


def flags_of(options: type[Any]) -> dict[str, Flag]:
    """The flags that are declared on a dataclass, by field."""
    return {one.name: one.metadata["flag"] for one in dataclasses.fields(options) if one.metadata}


class ParsedFlags:
    """Every value that each flag was given, in order. No rule between flags is applied yet."""

    def __init__(self, declared: Sequence[Flag]) -> None:
        self.parser = _argument_parser(declared)
        self.ignored_settings: list[str] = []  # of the --*-config flags
        self._readers = {flag.name: flag.read for flag in declared if flag.read}
        self._values: dict[str, list[Any]] = {flag.name: [] for flag in declared}

    def parse(self, argv: Sequence[str]) -> None:
        """Adds these arguments. Exits with a usage message if one cannot be read."""
        for name, found in vars(self.parser.parse_args(argv)).items():
            self._values[name] += found or []

    def set_default(self, name: str, value: object) -> None:
        if not self._values[name]:
            self._values[name].append(value)

    def set_default_from(self, name: str, variable: str, environment: Mapping[str, str]) -> None:
        if not self._values[name] and (text := environment.get(variable)):
            self.set_default(name, read_as(variable, self._readers[name], text))

    def all(self, name: str) -> list[Any]:
        return self._values[name]

    def last(self, name: str, default: Any = None) -> Any:
        return self.all(name)[-1] if self.all(name) else default

    def fields(self, options: type[Any]) -> dict[str, Any]:
        """For each field of the dataclass whose flag was given, the flag's last value."""
        declared = flags_of(options).items()
        return {field: self.last(flag.name) for field, flag in declared if self.all(flag.name)}


def read_as(source: str, read: Reader, text: str) -> Any:
    """Reads a value that is not a flag's own. An error names the `source` that it came from."""
    try:
        return read(text)
    except ValueError as error:
        raise UsageError(f"{source}: {error}") from None


def _argument_parser(flags: Sequence[Flag]) -> argparse.ArgumentParser:
    # Triton takes any unambiguous prefix of a flag, and published scripts say --model-repo.
    parser = argparse.ArgumentParser(
        prog="pyruntime serve",
        usage="%(prog)s --model-repository DIR [--graph PATH] [FLAG ...]",
        description="Serve a Triton model repository over gRPC and HTTP.",
    )
    served = parser.add_argument_group("flags")
    groups = {
        Status.NO_EFFECT: parser.add_argument_group("Triton's flags that have no effect here"),
        Status.REFUSED: parser.add_argument_group("Triton's flags that are refused"),
    }
    for flag in flags:
        names = [f"--{name}" for name in (flag.name, flag.alias) if name]
        group = groups.get(flag.status, served)
        group.add_argument(*names, dest=flag.name, help=flag.note, **_action(flag))
    return parser


def _action(flag: Flag) -> dict[str, Any]:
    if (read := flag.read) is None:
        return {"action": "append_const", "const": True}

    def convert(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from None

    metavar = "BOOL" if read is values.boolean else "VALUE"
    return {"action": "append", "type": convert, "metavar": metavar}
