"""Finds the line of each field in a config.pbtxt, so that an error can name it.

Protobuf's own parser does not record positions, so this scans the text again.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pyruntime.config.errors import ConfigError, FieldPath, at

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|\S""")


@dataclass
class FieldSpan:
    """One value of a field. A list of messages makes a node for each."""

    name: str
    start: int  # offsets in the text
    end: int
    value: str = ""  # of a scalar, without its quotes
    children: list[FieldSpan] = field(default_factory=list)

    def find(self, path: FieldPath) -> FieldSpan:
        """The node at `path`, or the deepest one on the way there that the text has."""
        node = self
        siblings: list[FieldSpan] = []
        for part in path:
            if isinstance(part, str):
                found = siblings = [child for child in node.children if child.name == part]
            elif isinstance(part, int):
                found = siblings[part : part + 1]
            else:
                found = [entry for entry in siblings if entry.find(("key",)).value == part[0]]
            if not found:
                break
            node = found[0]
        return node

    def walk(self) -> Iterator[FieldSpan]:
        nodes = [self]
        for node in nodes:
            yield node
            nodes += node.children


def is_balanced(text: str) -> bool:
    """Whether it closes as many brackets as it opens."""
    counts = Counter(_TOKEN.findall(text))
    return all(counts[opening] == counts[closing] for opening, closing in ("{}", "[]", "<>"))


def first_not_utf8(text: str) -> int | None:
    """The offset of the first token, comments aside, that has a byte which did not decode."""
    tokens = (match for match in _TOKEN.finditer(text) if not match[0].startswith("#"))
    return next((one.start() for one in tokens if re.search("[\udc80-\udcff]", one[0])), None)


def scan_fields(text: str) -> FieldSpan:
    """Accepts any text, valid or not."""
    root = FieldSpan("", 0, len(text))
    opened = [("{", root)]
    named: FieldSpan | None = None  # a field whose value has not begun
    for match in _TOKEN.finditer(text):
        token = match[0]
        bracket, parent = opened[-1]
        if token[0] in "#:,;":
            continue
        if token in "}>]":
            if len(opened) > 1:
                opened.pop()[1].end = match.end()
            named = None
        elif bracket == "[":
            if token in "{<":
                opened.append(("{", _add_element(opened[-2][1], parent, match.start())))
        elif named is not None:
            named.value, named.end = token.strip("\"'"), match.end()
            if token in "{<[":
                opened.append((token, named))
            named = None
        elif token[0] in "\"'{<[":  # the rest of a string, or a stray bracket
            continue
        else:
            named = FieldSpan(token, match.start(), match.end())
            parent.children.append(named)
    return root


def _add_element(message: FieldSpan, list_field: FieldSpan, start: int) -> FieldSpan:
    """The elements of a list take its place among the message's fields. It stays, with no name."""
    list_field.value, list_field.name = list_field.name or list_field.value, ""
    element = FieldSpan(list_field.value, start, start)
    message.children.append(element)
    return element


@dataclass(frozen=True)
class ConfigFile:
    """Where a configuration came from."""

    label: str  # the file, as the user knows it
    text: str | None = None  # None if there is no file

    def explain(self, error: Exception) -> str:
        """The error's message, with a file and a line for each problem in the configuration."""
        if isinstance(error, ConfigError) and error.problems:
            return "\n".join(self.locate(error.problems))
        return str(error)

    def locate(self, problems: Iterable[str]) -> list[str]:
        lines = []
        for problem in map(at, problems):
            position = problem.position
            if not position and self.text is not None:
                start = self._root.find(problem.field).start
                position = ":" + str(self.text.count("\n", 0, start) + 1)
            lines.append(f"{self.label}{position}: {problem}")
        return lines

    @functools.cached_property
    def _root(self) -> FieldSpan:
        return scan_fields(self.text or "")
