"""Decodes an input tensor according to its MLServer content type. A missing value becomes NaN."""

from __future__ import annotations

import base64
import datetime
import json
import math
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from pyruntime._worker import Tensor, TritonModelException
from pyruntime.backends.common.errors import bad_request
from pyruntime.common.loose_elements import JSON_CONTENT_TYPE, SENT_AS, objects


def _datetime(element: bytes) -> datetime.datetime:
    return datetime.datetime.fromisoformat(element.decode().replace("Z", "+00:00"))


def _json(element: bytes) -> Any:
    value = json.loads(element.decode())
    return math.nan if value is None else value


# By content type: the decoder, and for error messages, what it expects.
_DECODERS: dict[str, tuple[Callable[[bytes], Any], str]] = {
    **dict.fromkeys(("str", "np", "pd"), (bytes.decode, "UTF-8 text")),
    "base64": (lambda element: base64.b64decode(element, validate=True), "base64"),
    "datetime": (_datetime, "a date in the form of ISO 8601"),
    JSON_CONTENT_TYPE: (_json, "JSON texts"),
}


def decoded(tensor: Tensor, default: str) -> NDArray[Any]:
    """`default` is the content type of a tensor that names none."""
    name, parameters = tensor.name(), tensor.parameters()
    try:
        array = tensor.as_numpy()
    except TritonModelException:
        raise bad_request(f"input {name!r} is BF16; send it as FP32") from None
    content_type = str(parameters.get("content_type") or default or "np")
    if not array.dtype.hasobject:
        if content_type in ("base64", "datetime"):
            raise bad_request(
                f"input {name!r} has the content type {content_type}, which needs BYTES"
            )
        return array
    values = _decode(name, array.ravel().tolist(), content_type)
    if SENT_AS in parameters:  # mixed values came as JSON, whose strings still need decoding
        texts = [one.encode() if isinstance(one, str) else one for one in values]
        values = _decode(name, texts, str(parameters[SENT_AS] or default or "np"))
    return objects(values, array.shape)


def _decode(name: str, elements: list[Any], content_type: str) -> list[Any]:
    if content_type not in _DECODERS:
        raise bad_request(
            f"input {name!r} has the content type {content_type!r}; use one of "
            + ", ".join(_DECODERS)
        )
    decode, expected = _DECODERS[content_type]
    try:
        return [decode(one) if isinstance(one, bytes) else one for one in elements]
    except (ValueError, RecursionError) as error:
        raise bad_request(f"input {name!r} must be {expected}: {error}") from None
