"""Readers of a flag's value. Each raises ValueError, saying what it found and what it expected."""

from __future__ import annotations

import re
from collections.abc import Callable

INT_MAX = 2**31 - 1

_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
# Triton still takes the spellings of its older releases.
_TRACE_LEVELS = {"off": "OFF", "false": "OFF", "tensors": "TENSORS"} | dict.fromkeys(
    ("timestamps", "true", "on", "min", "max"), "TIMESTAMPS"
)

# Of a regular expression: flags, a class of characters, an escape, or any other character.
_PATTERN_TOKEN = re.compile(r"\(\?(?P<flags>[ims-]+)\)|\[\^?\]?(?:\\.|[^\]\\])*\]|\\.|.", re.DOTALL)


def _mismatch(text: str, expected: str) -> ValueError:
    return ValueError(f"found {text!r}; expected {expected}")


def _match(pattern: str, text: str, expected: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, text, re.DOTALL)):
        raise _mismatch(text, expected)
    return match


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    return lambda text: _match(pattern, text, expected)[0]


def to_text(value: object) -> str:
    """A default, as the help shows it."""
    if isinstance(value, bool):
        return str(value).lower()
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20)):
        if isinstance(value, int) and value and value % size == 0:
            return f"{value // size} {unit}"
    return str(value)


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise _mismatch(text, f"one of {', '.join(_BOOLEANS)}")
    return _BOOLEANS[text.lower()]


def integer(minimum: int = 0, maximum: int = INT_MAX) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (re.fullmatch(r"[-+]?[0-9]{1,20}", text) and minimum <= int(text) <= maximum):
            raise _mismatch(text, f"a whole number from {minimum} to {maximum}")
        return int(text)

    return read


port = integer(0, 65535)
byte_size = integer(0, 2**63 - 1)


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise _mismatch(text, "a number") from None


def choice(*choices: str) -> Callable[[str], str]:
    """Ignores case."""

    def read(text: str) -> str:
        for one in choices:
            if one.lower() == text.lower():
                return one
        raise _mismatch(text, f"one of {', '.join(choices)}")

    return read


nonempty = _matching(".+", "a value")
config_name = _matching(r"[^/\s]+", "the NAME of configs/NAME.pbtxt, with no slash or space")
topic_part = _matching("[A-Za-z0-9._-]{1,100}", "up to 100 letters, digits, '.', '_' and '-'")
host_name = _matching(
    r"(?a)\*|[\w.-]+|\[[0-9a-fA-F:.]+\]",
    "a host's name with no scheme or port, such as models.example.com, or *",
)


def verbosity(text: str) -> int:
    return int(_BOOLEANS[text.lower()]) if text.lower() in _BOOLEANS else integer()(text)


def header_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(_with_scoped_flags(text), re.IGNORECASE)
    except re.error as error:
        raise _mismatch(text, f"a regular expression ({error.msg})") from None


def _with_scoped_flags(pattern: str) -> str:
    """In Triton's RE2, (?-i) holds to the end of its group. Python has only (?-i:...)."""
    pieces = []
    scopes: list[list[str]] = [[]]  # for each open group, the flags that are in force in it
    for token in _PATTERN_TOKEN.finditer(pattern):
        piece = token[0]
        if token["flags"]:
            piece = f"(?{token['flags']}:"
            scopes[-1].append(piece)
        elif piece == "(":
            scopes.append([])
        elif piece == ")" and len(scopes) > 1:
            piece += ")" * len(scopes.pop())
        elif piece == "|":
            piece = ")" * len(scopes[-1]) + piece + "".join(scopes[-1])
        pieces.append(piece)
    return "".join(pieces) + ")" * len(scopes[0])


def port_range(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if not match or int(match[1]) > int(match[2]):
        raise _mismatch(text, "a range of ports, such as 9000-9999")
    return range(int(match[1]), int(match[2]) + 1)


def gpu_and_bytes(text: str) -> tuple[int, int]:
    match = _match("([0-9]{1,9}):([0-9]{1,18})", text, "GPU:BYTES, such as 0:1073741824")
    return int(match[1]), int(match[2])


def ensemble_and_steps(text: str) -> tuple[str, tuple[str, ...]]:
    expected = "ENSEMBLE, or ENSEMBLE:STEP,STEP with two steps or more"
    ensemble, steps = _match("([^:]+)(?::([^,]+(?:,[^,]+)+))?", text, expected).groups()
    return ensemble, tuple(steps.split(",")) if steps else ()


def trace_level(text: str) -> str:
    if text.lower() not in _TRACE_LEVELS:
        raise _mismatch(text, "one of OFF, TIMESTAMPS, TENSORS")
    return _TRACE_LEVELS[text.lower()]


def setting(text: str) -> tuple[str, ...]:
    """The key, with its group if it has one, and the value, of a --*-config flag."""
    expected = "SETTING=VALUE or GROUP,SETTING=VALUE"
    return _match("((?:[^,=]+,)?[^,=]+)=(.+)", text, expected).groups()


def attribute(text: str) -> tuple[str, ...]:
    return _match("([^=]+)=(.+)", text, "KEY=VALUE").groups()


def quantiles(text: str) -> tuple[float, ...]:
    """Each comes with the error that Triton's estimate may have, which is checked and dropped."""
    pairs = [[number(part) for part in pair.split(":")] for pair in text.split(",")]
    if not all(len(pair) == 2 and all(0 <= part <= 1 for part in pair) for pair in pairs):
        raise _mismatch(text, "QUANTILE:ERROR pairs from 0 to 1, such as 0.5:0.05,0.99:0.001")
    return tuple(sorted({quantile for quantile, _ in pairs}))
