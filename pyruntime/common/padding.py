"""Reads the parameters that say how requests of different lengths are padded to share a batch.

The server reads them to validate a configuration and to form batches, and a worker to pad.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

PAD_INPUTS = "pad_inputs"
TRIM_OUTPUTS = "trim_outputs"
MAX_LENGTH = "max_padded_length"
MAX_TOKENS = "max_batch_tokens"
PARAMETERS = (PAD_INPUTS, TRIM_OUTPUTS, MAX_LENGTH, MAX_TOKENS)
NONE = "none"  # in place of a list

BACKENDS = ("onnxruntime", "pytorch", "tensorflow", "tensorrt")  # those that can pad

# Each tensor's shape as the model sees it, without the batch axis.
Dims = Mapping[str, Sequence[int]]


class PaddingError(ValueError):
    def __init__(self, parameter: str, problem: str) -> None:
        super().__init__(f"parameter {parameter!r} {problem}")
        self.parameter = parameter


class PaddedInput(NamedTuple):
    axis: int  # the batch's is 0
    value: int | float


@dataclass(frozen=True)
class Padding:
    inputs: dict[str, PaddedInput]
    outputs: dict[str, tuple[int, ...]]  # the axes to cut back to a request's length
    max_length: int = 0  # zero for no limit
    max_tokens: int = 0  # zero for the scheduler's default


def asks_for_padding(parameters: Mapping[str, str]) -> bool:
    return parameters.get(PAD_INPUTS, NONE).strip() != NONE


def read_padding(parameters: Mapping[str, str], inputs: Dims, outputs: Dims) -> Padding | None:
    """None if nothing is padded. Raises PaddingError."""
    limits = _limit(parameters, MAX_LENGTH), _limit(parameters, MAX_TOKENS)
    if not asks_for_padding(parameters):
        if TRIM_OUTPUTS in parameters and PAD_INPUTS not in parameters:
            raise PaddingError(TRIM_OUTPUTS, f"needs {PAD_INPUTS!r} too")
        return None
    return Padding(_inputs(parameters, inputs), _outputs(parameters, outputs), *limits)


def _limit(parameters: Mapping[str, str], key: str) -> int:
    text = parameters.get(key)
    if text is not None and not re.fullmatch(r"[1-9][0-9]{0,17}", text.strip()):
        raise PaddingError(key, f"is {text!r}; it must be a whole number above 0")
    return int(text or 0)


def _entries(key: str, text: str, side: str, tensors: Dims) -> Iterator[tuple[str, str | None]]:
    """Each NAME or NAME=VALUE of a list."""
    for entry in text.split(","):
        name, equals, value = (part.strip() for part in entry.partition("="))
        if name not in tensors:
            raise PaddingError(key, f"names {name!r}, but the {side}s are {list(tensors)}")
        yield name, value if equals else None


def _variable_axes(dims: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(dims, 1) if size == -1]


def _inputs(parameters: Mapping[str, str], inputs: Dims) -> dict[str, PaddedInput]:
    padded = {}
    for name, text in _entries(PAD_INPUTS, parameters[PAD_INPUTS], "input", inputs):
        if name in padded:
            raise PaddingError(PAD_INPUTS, f"names {name!r} twice; keep one")
        if len(axes := _variable_axes(inputs[name])) != 1:
            problem = f"names {name!r}, whose dims {list(inputs[name])} must have exactly one -1"
            raise PaddingError(PAD_INPUTS, problem)
        padded[name] = PaddedInput(axes[0], _number(name, text or ""))
    return padded


def _number(name: str, text: str) -> int | float:
    try:
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    except ValueError:
        problem = f"needs a number to pad {name!r} with, as in '{name}=0'"
        raise PaddingError(PAD_INPUTS, problem) from None


def _outputs(parameters: Mapping[str, str], outputs: Dims) -> dict[str, tuple[int, ...]]:
    text = parameters.get(TRIM_OUTPUTS)
    if text is None and (variable := [name for name, dims in outputs.items() if -1 in dims]):
        raise PaddingError(
            PAD_INPUTS,
            f"needs {TRIM_OUTPUTS!r} too, as the size of {variable} may follow the padded length; "
            f"list the outputs to cut back, or write {NONE!r}",
        )
    trimmed: dict[str, tuple[int, ...]] = {}
    if text is None or text.strip() == NONE:
        return trimmed
    for name, given in _entries(TRIM_OUTPUTS, text, "output", outputs):
        axes = _variable_axes(outputs[name])
        chosen = [axis for axis in axes if given in (None, str(axis))]
        if len(chosen) != 1:
            ways = " or ".join(f"'{name}={axis}'" for axis in axes)
            raise PaddingError(
                TRIM_OUTPUTS,
                f"needs one variable axis of {name!r}, whose dims are {list(outputs[name])}; "
                + (f"write {ways}" if axes else "leave it out"),
            )
        trimmed[name] = tuple(sorted({*trimmed.get(name, ()), *chosen}))
    return trimmed
