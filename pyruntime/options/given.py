"""The flags as they were typed, read but not yet related to each other."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from pyruntime.options import values
from pyruntime.options.flags import FLAGS, Flag, Reader, Status


class UsageError(Exception):
    """The flags, or the environment variables that stand for them, are wrong."""


class Given:
    """A flag is named without its dashes. Exits with a usage message if one cannot be read."""

    def __init__(self, argv: Sequence[str]) -> None:
        self.parser = _parser()
        self.harmless_settings: list[str] = []  # of the --*-config flags
        self._values: dict[str, list[Any]] = {flag.name: [] for flag in FLAGS}
        self.extend(argv)

    def extend(self, argv: Sequence[str]) -> None:
        for name, found in vars(self.parser.parse_args(argv)).items():
            self._values[name] += found or []

    def imply(self, name: str, value: object) -> None:
        """Gives the flag this value, unless it has one."""
        if not self._values[name]:
            self._values[name].append(value)

    def imply_from(self, name: str, variable: str, environment: Mapping[str, str]) -> None:
        if not self._values[name] and (text := environment.get(variable)):
            read = next(flag.read for flag in FLAGS if flag.name == name and flag.read)
            self.imply(name, read_as(variable, read, text))

    def all(self, name: str) -> list[Any]:
        return self._values[name]

    def last(self, name: str, default: Any = None) -> Any:
        return self.all(name)[-1] if self.all(name) else default

    def fields(self, **names: str) -> dict[str, Any]:
        """For each field whose flag was given, the flag's last value."""
        return {field: self.last(name) for field, name in names.items() if self.all(name)}


def read_as(source: str, read: Reader, text: str) -> Any:
    try:
        return read(text)
    except ValueError as error:
        raise UsageError(f"{source}: {error}") from None


def _parser() -> argparse.ArgumentParser:
    # Triton takes any unambiguous start of a flag, and published scripts say --model-repo.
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
    for flag in FLAGS:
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
