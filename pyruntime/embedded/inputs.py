"""Checks a caller's arrays and options, and copies them into a request."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypedDict

import numpy as np
from numpy.typing import NDArray

from pyruntime import _core
from pyruntime._worker import Tensor, TritonModelException, array_of, serialize_strings
from pyruntime.common.loose_elements import carried
from pyruntime.embedded.errors import InvalidArgumentError, public_error

_MAX_TIMEOUT_S = 10**9


class _DLPack(Protocol):
    def __dlpack_device__(self) -> tuple[int, int]: ...


Value = bool | int | float | str
Inputs = Mapping[str, NDArray[Any] | _DLPack] | Iterable[Tensor]


class RequestOptions(TypedDict, total=False):
    version: int | None
    outputs: Sequence[str]
    timeout: float | None
    request_id: str
    parameters: Mapping[str, Value]
    priority: int
    sequence_id: int | str
    sequence_start: bool
    sequence_end: bool


# The options that the protocol spells as parameters.
_PARAMETERS = ("priority", "sequence_id", "sequence_start", "sequence_end")


def build_inference(
    engine: _core.Engine, model: str, inputs: Inputs, options: RequestOptions
) -> _core.Inference:
    if unknown := options.keys() - RequestOptions.__optional_keys__:
        known = ", ".join(RequestOptions.__annotations__)
        raise TypeError(f"there is no option {min(unknown)!r}; expected one of {known}")
    parameters = {
        **options.get("parameters", {}),
        **{name: value for name, value in options.items() if name in _PARAMETERS},
    }
    if isinstance(outputs := options.get("outputs", ()), str):
        raise InvalidArgumentError(f"outputs is {outputs!r}; expected a list, such as {[outputs]}")
    try:
        return _core.Inference.from_local(
            engine,
            *checked_model(model, options.get("version")),
            _text("request_id", options.get("request_id", "")),
            {_text("a parameter's name", k): _value(k, v) for k, v in parameters.items()},
            [_local_input(tensor) for tensor in _tensors(inputs)],
            [_text("an output's name", name) for name in outputs],
        )
    except _core.Error as error:
        raise public_error(error) from None


def timeout_us(options: RequestOptions) -> int | None:
    if (seconds := options.get("timeout")) is None:
        return None
    if not seconds >= 0:
        raise InvalidArgumentError(f"timeout is {seconds}; expected seconds from 0 up, or None")
    return max(1, math.ceil(min(seconds, _MAX_TIMEOUT_S) * 1e6))


def checked_model(model: str, version: int | None = None) -> tuple[str, str]:
    name = _text("the model's name", model)
    return name, "" if version is None else _text("version", str(version))


def _text(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise InvalidArgumentError(f"{what} is {reprlib.repr(text)}; expected a string")
    try:
        text.encode()
    except UnicodeError:
        raise InvalidArgumentError(f"{what} is {reprlib.repr(text)}; expected Unicode") from None
    return text


def _value(name: str, value: object) -> Value:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        return _text(f"parameter {name!r}", value)
    if isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**64):
        return value
    raise InvalidArgumentError(
        f"parameter {name!r} is {reprlib.repr(value)}; expected a bool, a 64-bit integer, a float "
        "or a string"
    )


def _tensors(inputs: Inputs) -> list[Tensor]:
    if isinstance(inputs, Mapping):
        return [_tensor(_text("an input's name", name), inputs[name]) for name in inputs]
    tensors = list(inputs)
    for one in tensors:
        if not isinstance(one, Tensor):
            raise InvalidArgumentError(
                f"the inputs hold a {type(one).__name__}; expected a dict of arrays by name, or a "
                "list of pyruntime.Tensor"
            )
    return tensors


def _tensor(name: str, source: Any) -> Tensor:
    try:
        if isinstance(source, np.ndarray | np.generic):
            return Tensor(name, np.asarray(source))
        if hasattr(source, "__dlpack__"):
            return Tensor.from_dlpack(name, source)
        if hasattr(source, "__cuda_array_interface__"):
            return Tensor(name, source)
    except (TritonModelException, BufferError, UnicodeError) as error:
        raise InvalidArgumentError(f"input {name!r}: {error}") from None
    raise InvalidArgumentError(
        f"input {name!r} is a {type(source).__name__}; expected a NumPy array or a DLPack tensor"
    )


def _local_input(tensor: Tensor) -> _core._LocalInput:
    try:
        array, parameters = carried(array_of(tensor), tensor.parameters())
    except (TritonModelException, ValueError, TypeError) as error:
        raise InvalidArgumentError(f"input {tensor.name()!r}: {error}") from None
    # As bytes, because NumPy gives no buffer for some types.
    data = (
        serialize_strings(array)
        if array.dtype.kind in "OSU"
        else np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    )
    return tensor.name(), tensor.triton_dtype(), array.shape, data, parameters
