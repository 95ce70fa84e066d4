"""Parses the text of a config.pbtxt, and reports as many syntax errors as it can.

Protobuf stops at the first error. So each error is repaired by a guess, and the text parsed again.
"""

from __future__ import annotations

import re

from google.protobuf import text_format

from pyruntime.config.errors import Problem, choices, closest
from pyruntime.config.schema import ModelConfig
from pyruntime.config.source_positions import first_not_utf8, is_balanced, scan_fields

_MAX_PARSED_CHARACTERS = 1 << 20  # each error means parsing the text again
_MAX_ERRORS = 100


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
        if repaired is None or not is_balanced(repaired):
            break
        text = repaired
    return None, errors


def _parse_strictly(text: str) -> ModelConfig:
    try:
        return text_format.Parse(text, ModelConfig())
    except (SystemError, UnicodeError):  # protobuf has looked up such bytes as a name
        if (offset := first_not_utf8(text)) is None:
            raise
        raise _error_at(text, offset, "surrogates not allowed") from None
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
        return explanation, _correct_spelling(text, offset, found[2], names) or _drop_field(
            text, offset
        )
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
    for node in scan_fields(text).walk():
        if node.start == offset and node.end < len(text) and (node.name or node.value):
            rest = re.sub(r"^(\s*)[,;]", r"\1 ", text[node.end :])
            return text[:offset] + re.sub(".", " ", text[offset : node.end]) + rest
    return None
