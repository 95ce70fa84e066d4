"""Parses the text of a config.pbtxt, and finds the line of each field, so that errors can name it.

Protobuf's parser stops at the first error, so each error is repaired by a guess and the text parsed
again. It records no positions either, so `_scan_fields` reads the text a second time for those.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from google.protobuf import text_format

from pyruntime.config.errors import ConfigError, FieldPath, Problem, at, choices, closest
from pyruntime.config.schema import ModelConfig

_MAX_PARSED_CHARACTERS = 1 << 20  # each error means parsing the text again
_MAX_ERRORS = 100

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|\S""")


def parse(text: str) -> tuple[ModelConfig | None, list[Problem]]:
    """The configuration with its errors repaired, or None if they cannot be, and the errors."""
    errors: list[Problem] = []
    while len(errors) < _MAX_ERRORS and len(errors) * len(text) <= _MAX_PARSED_CHARACTERS:
        try:
            return _parse_strictly(text), errors
        except text_format.ParseError as error:
            line, column = error.GetLine() or 1, error.GetColumn() or 1
            lines = text.split("\n")
            reason = str(error).removeprefix(f"{line}:{column} : ")
            reason = reason.removeprefix(f"'{lines[line - 1]}': ")
        offset = sum(len(one) + 1 for one in lines[: line - 1]) + column - 1
        explanation, repaired = _explain(reason, text, offset)
        errors.append(Problem(explanation))
        errors[-1].position = f":{line}:{column}"
        # Past a stray word or a lost bracket, every field would look like an error.
        if repaired is None or not _is_balanced(repaired):
            break
        text = repaired
    return None, errors


def _parse_strictly(text: str) -> ModelConfig:
    try:
        return text_format.Parse(text, ModelConfig())
    except (SystemError, UnicodeError):  # protobuf has looked up such bytes as a name
        for token in _TOKEN.finditer(text):
            if not token[0].startswith("#") and re.search("[\udc80-\udcff]", token[0]):
                raise _error_at(text, token.start(), "surrogates not allowed") from None
        raise
    except ValueError as error:  # for an enum's number, protobuf says what but not where
        number = str(error).rpartition(" ")[2]
        raise _error_at(text, max(text.find(number), 0), str(error)) from None


def _error_at(text: str, offset: int, reason: str) -> text_format.ParseError:
    line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    return text_format.ParseError(reason, line, column)


def _explain(reason: str, text: str, offset: int) -> tuple[str, str | None]:
    """The parser's message with what would work, and the text without the error."""
    pool = ModelConfig.DESCRIPTOR.file.pool
    if found := re.fullmatch(r'Message type "(.+)" has no field named "(.+)"\.', reason):
        message = pool.FindMessageTypeByName(found[1])
        names = message.fields_by_name
        explanation = f"{message.name} has no field {found[2]!r}; {choices(found[2], names)}"
        repaired = _correct_spelling(text, offset, found[2], names) or _drop_field(text, offset)
        return explanation, repaired
    if found := re.fullmatch(r'Enum type "(.+)" has no value named (.+)\.', reason):
        enum = pool.FindEnumTypeByName(found[1])
        names = enum.values_by_name
        explanation = f"{found[2]} is not a {enum.name}; {choices(found[2], names)}"
        return explanation, _correct_spelling(text, offset, found[2], names)
    if re.search("[\0\udc80-\udcff]|surrogates not allowed", reason):
        return "this is not UTF-8 text; save the file as UTF-8", None
    return reason, None


def _correct_spelling(text: str, offset: int, wrong: str, names: list[str]) -> str | None:
    if not text.startswith(wrong, offset) or not (right := closest(wrong, names)):
        return None
    repaired = text[:offset] + right + text[offset + len(wrong) :]
    # A guess that the parser refuses on the same line, for its type say, was a bad guess.
    try:
        _parse_strictly(repaired)
    except text_format.ParseError as error:
        is_another = re.search("has no (field|value) named", str(error))
        if error.GetLine() == text.count("\n", 0, offset) + 1 and not is_another:
            return None
    return repaired


def _drop_field(text: str, offset: int) -> str | None:
    if not re.match(r"\w+\s*[:{<]", text[offset:]):
        return None
    nodes = [_scan_fields(text)]
    for node in nodes:
        nodes += node.children
        if node.start == offset and node.end < len(text) and (node.name or node.value):
            rest = re.sub(r"^(\s*)[,;]", r"\1 ", text[node.end :])
            return text[:offset] + re.sub(".", " ", text[offset : node.end]) + rest
    return None


@dataclass
class _FieldSpan:
    """One value of a field. A list of messages makes a node for each."""

    name: str
    start: int  # offsets in the text
    end: int
    value: str = ""  # of a scalar, without its quotes
    children: list[_FieldSpan] = field(default_factory=list)

    def find(self, path: FieldPath) -> _FieldSpan:
        """The node at `path`, or the deepest one on the way there that the text has."""
        node = self
        siblings: list[_FieldSpan] = []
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


def _is_balanced(text: str) -> bool:
    """Whether it closes as many brackets as it opens."""
    counts = Counter(_TOKEN.findall(text))
    return all(counts[opening] == counts[closing] for opening, closing in ("{}", "[]", "<>"))


def _scan_fields(text: str) -> _FieldSpan:
    """Accepts any text, valid or not."""
    root = _FieldSpan("", 0, len(text))
    opened = [("{", root)]
    named: _FieldSpan | None = None  # a field whose value has not begun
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
            named = _FieldSpan(token, match.start(), match.end())
            parent.children.append(named)
    return root


def _add_element(message: _FieldSpan, list_field: _FieldSpan, start: int) -> _FieldSpan:
    """The elements of a list take its place among the message's fields. It stays, with no name."""
    list_field.value, list_field.name = list_field.name or list_field.value, ""
    element = _FieldSpan(list_field.value, start, start)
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
    def _root(self) -> _FieldSpan:
        return _scan_fields(self.text or "")
