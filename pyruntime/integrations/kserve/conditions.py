"""A step's `condition`: a GJSON path, which holds if it finds anything at all."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from pyruntime._core import Packet
from pyruntime.graphs.codecs import MAX_JSON_READ_ON_LOOP, run_codec
from pyruntime.integrations.kserve import bodies

MAX_LENGTH = 1000  # pygjson recurses on a path's parts

_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_MODIFIERS = "@this, @valid, @ugly, @pretty, @reverse, @flatten and @join"
_QUOTED = re.compile(r'\\.|"(?:\\.|[^"\\])*"', re.DOTALL)
# What follows a query's operator is a value, and no part of a path.
_VALUE = re.compile(r"(?<=[^.|,:(\[{])(?:[!<>]=?|[=%])[^()]*(?=\))|(?<=\()[!<>=%][^()]*(?=\))")
_STARTS_PART = r"(?:^|(?<=[.|,:(\[{]))"
# Go's GJSON has these, and pygjson would quietly find nothing.
_UNSUPPORTED = (
    (rf"{_STARTS_PART}@(?:keys|values|tostr|fromstr|group|dig)\b", f"there are {_MODIFIERS}"),
    (rf"{_STARTS_PART}!", "a path here cannot hold a literal"),
    (r"#\[", "write a query as #(...)"),
)
_TILDE = re.compile(r"=\s*(~(?!(?:true|false)\s*\))[^)]*)")
_MAY_READ_DATA = re.compile(r"data(?!type)|[*?\\]")


class Condition:
    def __init__(self, text: str) -> None:
        """Raises ValueError. GJSON itself refuses nothing: a malformed path just never holds."""
        import pygjson

        _check(text)
        self.text = text
        self._path = pygjson.compile(text)
        self._get = pygjson.get_bytes
        # The elements of V2 tensors are printed only for a path that could reach them: one that
        # mentions `data`, or has a wildcard or a backslash.
        self.may_read_data = bool(_MAY_READ_DATA.search(text))

    def holds(self, body: bytes) -> bool:
        """`body` must be JSON of a bounded depth, or pygjson may overflow its stack."""
        return self._get(body, self._path).exists()


class NotJsonError(Exception):
    """There is nothing for a condition to look at. NaN and Infinity do count as JSON."""


async def first_match(packet: Packet, conditions: Sequence[Condition | None]) -> int | None:
    """The index of the first that holds. Raises NotJsonError, or Error for unprintable tensors."""
    reads_data = any(one.may_read_data for one in conditions if one)
    body = await bodies.to_json(packet, bodies.to_v2 if reads_data else _to_v2_without_data)
    if not packet.is_plain and await bodies.outline_if_json(body) is None:
        raise NotJsonError

    def search(_is_off_loop: bool) -> int | None:  # pygjson lets the GIL go by itself
        return next((i for i, one in enumerate(conditions) if one and one.holds(body)), None)

    try:
        return await run_codec(search, len(body) > MAX_JSON_READ_ON_LOOP)
    except ValueError:  # it is not UTF-8
        raise NotJsonError from None


async def _to_v2_without_data(packet: Packet) -> bytes:
    """Its cost does not grow with the tensors, and it takes elements that JSON could not hold."""
    message = json.loads(await bodies.to_v2(packet.replace(tensors=())))
    message["outputs" if packet.model else "inputs"] = [
        {"name": one.name, "datatype": one.datatype, "shape": one.shape}
        | ({"parameters": one.parameters} if one.parameters else {})
        for one in packet.tensors
    ]
    return json.dumps(message).encode()


def _check(text: str) -> None:
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it has more than {MAX_LENGTH} characters")
    bare = _QUOTED.sub(lambda match: "_" * len(match[0]), text)
    if stray := re.search(r'["\\]', bare):
        what = "quote is never closed" if stray[0] == '"' else "backslash escapes nothing"
        raise ValueError(f"at character {stray.start() + 1}, the {what}")
    if tilde := _TILDE.search(bare):
        raise ValueError(f"{tilde[1]!r} is not supported; ~true and ~false are")
    path = _VALUE.sub(lambda match: "_" * len(match[0]), bare)
    _check_brackets(path)
    for pattern, hint in _UNSUPPORTED:
        if found := re.search(pattern, path):
            raise ValueError(f"{found[0]!r} is not supported; {hint}")
    if re.search(r"==|!=|[<>]", path):
        raise ValueError("a comparison belongs in a query, as in [@this].#(source==client)")
    if re.search(r"[.|]$|[^.]\.\.|^\||^\.[^.]|^\$\.", path):
        raise ValueError("a path is keys joined by '.', as in instances.0.name, with none empty")


def _check_brackets(path: str) -> None:
    opened: list[int] = []
    for index, symbol in enumerate(path):
        if symbol in _CLOSERS:
            opened.append(index)
        elif symbol in ")]}" and not (opened and _CLOSERS[path[opened.pop()]] == symbol):
            raise ValueError(f"at character {index + 1}, {symbol!r} closes nothing")
    if opened:
        raise ValueError(f"at character {opened[-1] + 1}, {path[opened[-1]]!r} is never closed")
