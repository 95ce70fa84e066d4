"""Carries an object array that holds more than texts as BYTES, as csrc/codec/json_data.h does.

Each element becomes its JSON text, and the parameter `sent_as` keeps the tensor's content type.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

SENT_AS = "sent_as"
JSON_CONTENT_TYPE = "pd_json"


def objects(values: Iterable[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Unlike `np.array`, it leaves an element that is a list whole."""
    return np.fromiter(values, object).reshape(shape)


def carried(array: NDArray[Any], parameters: dict[str, Any]) -> tuple[NDArray[Any], dict[str, Any]]:
    """Both as they are, unless `str` would hide a missing value, or a number among texts."""
    if not array.dtype.hasobject:
        return array, parameters
    others = [one for one in array.flat if not isinstance(one, str | bytes | bytearray)]
    content_type = parameters.get("content_type", "")
    is_mixed = 0 < len(others) < array.size and content_type in ("", "np")
    if not is_mixed and not any(map(_is_missing, others)):
        return array, parameters
    texts = ("null" if _is_missing(one) else json.dumps(one, default=_plain) for one in array.flat)
    marks = {"content_type": JSON_CONTENT_TYPE, SENT_AS: content_type}
    return objects(texts, array.shape), parameters | marks


def _is_missing(value: object) -> bool:
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")  # of pandas


def _plain(value: object) -> object:
    if isinstance(value, bytes | bytearray):
        return value.decode()
    return value.item() if isinstance(value, np.generic) else str(value)
