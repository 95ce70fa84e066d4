"""Reads YAML or JSON as Kubernetes does: to JSON's types, with the line of every value."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import yaml

from pyruntime.config.errors import ConfigError
from pyruntime.graphs.manifest_document import KeyPath, Part

MAX_BYTES = 4 << 20
MAX_VALUES = 200_000  # in a file, with each alias counted as all that it stands for
MAX_DEPTH = 64
MAX_ALIASED_TEXT = 16 << 20  # characters, in all that the aliases of a file stand for

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_CONSTRUCTED = {_TAG + name for name in ("null", "bool", "int", "float")}
_JSON_EXPONENT = re.compile(r"-?[0-9]+(\.[0-9]+)?[eE][-+]?[0-9]+")  # YAML 1.1 wants more of one
_MAX_NUMBER_CHARS = 100
# JSON writes an emoji as a pair of escapes, which YAML lacks. An escaped backslash begins none.
_JSON_PAIR = re.compile(rb"\\\\|(\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})")


def read_values(data: bytes, file: str) -> list[Part]:
    """One for each document that is not empty. Raises ConfigError."""
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{file}: larger than {MAX_BYTES >> 20} MiB; split it into several files")
    if data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        data = _JSON_PAIR.sub(_unescape_pair, data)
    try:
        return list(_ValueBuilder(data, file).documents())
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        location = f"{file}:{mark.line + 1}:{mark.column + 1}" if mark else file
        began = error.context_mark
        context = f" ({error.context}, from line {began.line + 1})" if began else ""
        raise ConfigError(f"{location}: not valid YAML: {error.problem}{context}") from None
    except yaml.reader.ReaderError as error:
        problem = f"not UTF-8 text: {error.reason}, at offset {error.position}"
        raise ConfigError(f"{file}: {problem}") from None


def _unescape_pair(found: re.Match[bytes]) -> bytes:
    return str(json.loads(b'"%b"' % found[1])).encode() if found[1] else found[0]


class _ValueBuilder:
    """Works from the parser's events, so that it stops at a limit before the work is done."""

    def __init__(self, data: bytes, file: str) -> None:
        self._loader: Any = _Loader(data)
        self._file = file
        self._count = 0
        self._aliased_text = 0
        self._lines: dict[KeyPath, int] = {}
        self._anchors: dict[str, Any] = {}

    def documents(self) -> Iterator[Part]:
        while self._loader.check_event():
            if isinstance(self._loader.get_event(), yaml.DocumentStartEvent):
                self._lines, self._anchors = {}, {}
                if (value := self._value(())) is not None:
                    yield Part(value, self._file, self._lines)

    def _value(self, path: KeyPath) -> Any:
        event = self._loader.get_event()
        self._lines.setdefault(path, _line(event))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(event, f"*{event.anchor} needs a finished &{event.anchor} above it")
            return self._copy(self._anchors[event.anchor], event, len(path))
        self._count_one(event, len(path))
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not self._skip_if(yaml.SequenceEndEvent):
                value.append(self._value((*path, len(value))))
        else:
            value = self._mapping(path)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, path: KeyPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not self._skip_if(yaml.MappingEndEvent):
            event = self._loader.get_event()
            if not isinstance(event, yaml.ScalarEvent):
                self._refuse(event, "a key must be plain text; is this a template, not filled in?")
            inner = (*path, event.value)
            if event.value in own:
                problem = f"{event.value!r} is given twice, first on line {self._lines[inner]}"
                hint = "" if path else "; put a line of --- between documents"
                self._refuse(event, problem + hint)
            self._lines[inner] = _line(event)
            value = self._value(inner)
            if event.value != "<<" or not event.implicit[0]:
                own[event.value] = value
                continue
            for other in value if isinstance(value, list) else [value]:
                if not isinstance(other, dict):
                    self._refuse(event, "<< takes a mapping, or a list of mappings")
                merged |= {key: one for key, one in other.items() if key not in merged}
        return merged | own

    def _scalar(self, event: Any) -> Any:
        text, tag = event.value, event.tag
        if tag in (None, "!"):
            if not event.implicit[0] or ":" in text or len(text) > _MAX_NUMBER_CHARS:
                return text  # only PyYAML takes 1:30 for a number
            if _JSON_EXPONENT.fullmatch(text):
                return float(text)
            tag = self._loader.resolve(yaml.ScalarNode, text, event.implicit)
        elif tag not in _CONSTRUCTED and tag != _TAG + "str":
            self._refuse(event, f"the tag {tag!r} is not supported; write a plain value")
        if tag not in _CONSTRUCTED:
            return text
        try:
            return self._loader.construct_object(yaml.ScalarNode(tag, text))
        except (ValueError, LookupError):
            self._refuse(event, f"this is no {tag.removeprefix(_TAG)}; put text in quotes")

    def _copy(self, value: Any, event: Any, depth: int) -> Any:
        self._count_one(event, depth)
        if isinstance(value, str | dict):
            self._aliased_text += len(value) if isinstance(value, str) else sum(map(len, value))
            if self._aliased_text > MAX_ALIASED_TEXT:
                self._refuse(event, f"aliases stand for over {MAX_ALIASED_TEXT >> 20} MiB of text")
        if isinstance(value, dict):
            return {key: self._copy(one, event, depth + 1) for key, one in value.items()}
        if isinstance(value, list):
            return [self._copy(one, event, depth + 1) for one in value]
        return value

    def _skip_if(self, kind: type) -> bool:
        return bool(self._loader.check_event(kind) and self._loader.get_event())

    def _count_one(self, event: Any, depth: int) -> None:
        self._count += 1
        if self._count > MAX_VALUES:
            self._refuse(event, f"more than {MAX_VALUES:,} values, with aliases written out")
        if depth > MAX_DEPTH:
            self._refuse(event, f"nested more than {MAX_DEPTH} deep")

    def _refuse(self, event: Any, problem: str) -> NoReturn:
        raise ConfigError(f"{self._file}:{_line(event)}: {problem}")


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
