"""Typed access to the fields of a Kubernetes manifest, with errors that give the file and line."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from pyruntime.config.errors import ConfigError, choices

KeyPath = tuple[str | int, ...]

_MAX_QUOTED_CHARS = 60


@dataclass(frozen=True, eq=False)
class Part:
    """A field of a manifest, which may be absent. As in Kubernetes, null means absent.

    A reader such as `text` raises ConfigError if the value is of another type, or if it is
    absent and the reader was given no default.
    """

    value: Any  # as JSON would have it: every key is a string
    file: str
    lines: Mapping[KeyPath, int]  # of everything in its document; empty if there is no file
    path: KeyPath = ()
    subject: str = ""  # "Pipeline 'chain'"

    def __getitem__(self, key: str) -> Part:
        """A field of a mapping, either of which may be absent."""
        return self._child(key, self._as(dict, "a mapping", {}).get(key))

    @property
    def is_given(self) -> bool:
        return self.value is not None

    @property
    def location(self) -> str:
        """FILE:LINE. What is absent has the line of what should hold it."""
        paths = (self.path[:length] for length in range(len(self.path), -1, -1))
        line = next((self.lines[path] for path in paths if path in self.lines), None)
        return self.file if line is None else f"{self.file}:{line}"

    def locate(self, problem: str) -> str:
        """As in `a.yaml:9: Pipeline 'chain', spec.steps[1].name: PROBLEM`."""
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.path)
        path = path.removeprefix(".")
        within = ", ".join(filter(None, (self.subject, path if path.isprintable() else repr(path))))
        return ": ".join(filter(None, (self.location, within, problem)))

    def refuse(self, problem: str) -> NoReturn:
        raise ConfigError(self.locate(problem))

    def about(self, what: str) -> Part:
        """The same part. Messages about it, and about all within it, also say `what`."""
        return replace(self, subject=f"{self.subject}, {what}")

    def required(self) -> Part:
        if self.value is None:
            self.refuse("this field is required")
        return self

    def only(self, *known: str, ignored: Collection[str] = ()) -> Part:
        """Refuses a mapping that has other fields. The `ignored` are never suggested."""
        for key, part in self.entries().items():
            if key not in known and key not in ignored:
                part.refuse(f"unknown field; {choices(key, known)}")
        return self

    def entries(self) -> dict[str, Part]:
        """Of a mapping, in the order written. Empty if it is absent."""
        mapping = self._as(dict, "a mapping", {})
        return {key: self._child(key, value) for key, value in mapping.items()}

    def elements(self) -> list[Part]:
        """Of a list. Empty if it is absent."""
        return [self._child(*item) for item in enumerate(self._as(list, "a list", []))]

    def text(self, default: str | None = None) -> str:
        is_bare = isinstance(self.value, int | float)
        return str(self._as(str, "a string (put it in quotes)" if is_bare else "a string", default))

    def choice(self, *allowed: str, default: str | None = None) -> str:
        if self.value is None and default is None:
            self.refuse(f"this field is required; {choices('', allowed)}")
        text = self.text(default)
        if self.is_given and text not in allowed:
            self.refuse(f"found {_describe(text)}; {choices(text, allowed)}")
        return text

    def boolean(self, default: bool | None = None) -> bool:
        return bool(self._as(bool, "true or false", default))

    def integer(self, default: int | None = None, low: int = 0, high: int = 2**63 - 1) -> int:
        is_whole = isinstance(self.value, float) and self.value.is_integer()
        number = int(self.value if is_whole else self._as(int, "a whole number", default))
        if self.is_given and not low <= number <= high:
            bound = f"at least {low}" if number < low else f"at most {high}"
            self.refuse(f"found {_describe(self.value)}, but it must be {bound}")
        return number

    def _as(self, kind: type, expected: str, default: Any) -> Any:
        if self.value is None and default is not None:
            return default
        if type(self.required().value) is not kind:
            self.refuse(f"found {_describe(self.value)}, but it must be {expected}")
        return self.value

    def _child(self, key: str | int, value: Any) -> Part:
        return Part(value, self.file, self.lines, (*self.path, key), self.subject)


@dataclass(frozen=True, eq=False)
class Document:
    """A manifest whose `apiVersion`, `kind` and `metadata` are valid. Its `spec` is unchecked."""

    kind: str  # the name of a `ManifestKind`
    name: str  # it can name a model, though perhaps not by its dialect's own rule
    root: Part
    is_from_flag: bool = False  # it is the `spec` that --graph-json gave

    @property
    def spec(self) -> Part:
        return self.root["spec"]

    @property
    def annotations(self) -> Part:
        return self.root["metadata"]["annotations"]

    @property
    def content(self) -> object:
        """Equal for two documents that mean the same, wherever and however they are written."""
        return self.kind, self.name, self.annotations.value or {}, _comparable(self.spec.value)


def _comparable(value: Any) -> Any:
    """Without nulls, and with `true` unequal to 1."""
    if isinstance(value, dict):
        return {key: _comparable(one) for key, one in value.items() if one is not None}
    return [_comparable(one) for one in value] if isinstance(value, list) else (type(value), value)


def _describe(value: object) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= _MAX_QUOTED_CHARS else f"{text[:_MAX_QUOTED_CHARS]}..."
